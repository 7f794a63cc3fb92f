"""The logits that the sampler gets, after any gather, scaling or soft-capping."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..findings import Finding
from ..ops import Actual
from ..recordings.engine_run import EngineRun
from ..reference_pass import ReferencePass
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import Site

LOGITS = "logits"


@dataclass(frozen=True)
class LogitsCall:
    output: Tensor


class LogitsSite(Site):
    kind = "logits"

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        yield cls(LOGITS, run, required=True)

    def rows(self, step: int) -> Tensor:
        return self.run.logit_rows[step]

    def attach(self, reference: ReferencePass) -> None:
        def offer(_: object, args: object, output: Any) -> None:
            logits, among = output.logits.flatten(0, -2), reference.batch.has_logits
            # A model that does not call its head as a module has the logits of every row.
            reference.offer(
                self.name, logits[among] if len(logits) == len(among) else logits, among
            )

        reference.model.model.register_forward_hook(offer)

    def actual(self, rows: Tensor, part: str) -> Iterator[Actual]:
        for rank in self.first_calls:
            yield (rank,), self.gather(rows, rank, lambda call: call.output), slice(None)

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        return self.compare_op("output")
