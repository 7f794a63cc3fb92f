"""An all-reduce: each rank must get the sum of what all ranks of its group put in."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...numerics.bounds import all_reduce_bound, closest, unit_roundoff
from ...numerics.row_sums import SUMMING_ERROR
from ...numerics.slopes import compare_slope, slope_sums
from ..failure_file import FailedOp
from ..findings import GAIN, SUMS, Finding
from ..recordings.engine_run import EngineRun
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import ExpectedAt, Site
from .op_calls import ALL_REDUCE, failed_call


class AllReduceSite(Site):
    kind = ALL_REDUCE

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        for name in run.ops_of_kind(ALL_REDUCE):
            # A vision tower's all-reduces shift the numbers of the others, in its one step.
            calls = (call for by_rank in run.calls(name).values() for call in by_rank.values())
            if len({call.output.shape[1] for call in calls}) == 1:
                yield cls(name, run, required=False)

    @property
    def runs_in_every_step(self) -> bool:
        return False

    def _group(self, rank: int) -> range:
        size = self.first_calls[rank].settings["ranks"]
        return range(rank - rank % size, rank - rank % size + size)

    def _terms(self, rows: Tensor, rank: int) -> Tensor:
        terms = [self.gather(rows, each, lambda call: call.inputs[0]) for each in self._group(rank)]
        return torch.stack(terms)

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        rows = self.is_recorded.nonzero()[:, 0]
        for rank in self.first_calls:
            terms, actual = self._terms(rows, rank), self.gather(rows, rank, lambda c: c.output)
            expected = terms.double().sum(0)
            distance = closest((actual - expected).abs(), all_reduce_bound(terms))
            yield self.finding("output", "worst case", rows, [rank], distance)
            if slope := compare_slope(slope_sums(actual, expected), actual.dtype, len(terms)):
                yield self.finding("output", GAIN, rows, [rank], slope)
            sizes = expected.norm(dim=1).clamp_min(torch.finfo(actual.dtype).tiny)
            yield from self._compare_sums(rank, (all_reduce_bound(terms).norm(dim=1) / sizes).max())

    def _compare_sums(self, rank: int, bound: Tensor) -> Iterator[Finding]:
        """The rows that were not kept. `bound` is the largest on a row that was."""
        distances = {}
        for step, by_rank in self.samples.items():
            if own := by_rank[rank].sums:
                total = sum(sums.operand for r in self._group(rank) if (sums := by_rank[r].sums))
                errors = (own.output - total).norm(dim=1, keepdim=True) / own.size.clamp_min(
                    torch.finfo(own.size.dtype).tiny
                )
                # The sums are in float32, and so are no more exact than a float32 model's values.
                distances[step] = closest(errors, bound + SUMMING_ERROR)
        if distances:
            step = max(distances, key=lambda each: distances[each].share)
            yield self.finding_of_no_token("output", SUMS, step, [rank], distances[step])

    def failed_op(
        self, finding: Finding, reference: Reference, expected_at: ExpectedAt
    ) -> FailedOp | None:
        if not finding.token:
            return None
        group = self._group(rank := finding.ranks[0])
        terms = self._terms(torch.tensor([finding.token.row]), rank)
        if (op := failed_call(self.run, self.name, finding, terms.double().sum(0), group)) is None:
            return None
        settings, bounds = {**op.settings, "rank": group.index(rank)}, all_reduce_bound(terms)
        size = op.expected_output.norm().clamp_min(torch.finfo(terms.dtype).tiny)
        bound = float(bounds.norm() / size) + unit_roundoff(terms.dtype)
        return replace(op, settings=settings, bound=bound, element_bounds=bounds)
