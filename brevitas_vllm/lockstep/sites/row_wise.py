"""The rows of a large model's norms and activations that were not kept.

Such an op works row by row. So the worker runs it again in small batches, and each row must come
out the same. The kept rows show that what comes out is right.
"""

from collections.abc import Iterator

import torch

from ...numerics.bounds import closest, op_bound
from ..findings import IN_OTHER_BATCH, Finding
from ..ops import ACTIVATION, Op
from ..recordings.engine_run import EngineRun
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import Site


class RowWiseSite(Site):
    """An activation's kept rows are compared at the input of the next layer."""

    kind = "activation"
    op: Op = ACTIVATION

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        return (cls(name, run, required=False) for name in run.ops_of_kind(cls.op.name))

    @property
    def runs_in_every_step(self) -> bool:
        return False

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        for rank, first in self.first_calls.items():
            if found := self.by_row(rank, "batch_dependence"):
                rows, errors = found
                # Both results are rounded.
                bound = 2 * op_bound(self.op.roundings or 0, model.served, first.output.shape[1])
                yield self.finding("output", IN_OTHER_BATCH, rows, [rank], closest(errors, bound))
