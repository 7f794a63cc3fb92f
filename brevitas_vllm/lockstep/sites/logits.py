"""The logits that the sampler gets, after any gather, scaling or soft-capping."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...numerics.bounds import compare_relative
from ..engine_run import EngineRun
from ..findings import Finding
from ..reference import Reference
from ..replay import Expected, Replay
from .base import Site

LOGITS = "logits"


@dataclass(frozen=True)
class LogitsCall:
    output: Tensor


class LogitsSite(Site):
    kind = "logits"
    call_type = LogitsCall

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        yield cls(LOGITS, run, required=True)

    def token_indices(self, step: int) -> Tensor:
        return self.run.sampled_indices(step)

    def attach(self, replay: Replay) -> None:
        replay.model.model.register_forward_hook(
            lambda _, __, output: replay.keep(self.name, replay.token_indices, output.logits[0])
        )

    def compare(self, expected: Expected) -> Iterator[Finding]:
        precise, bound = expected.precise[self.name], expected.bound(self.name)
        for step, rank, call in self.each_call():
            distance = compare_relative(call.output, precise[self.token_indices(step)], bound)
            yield self.finding("output", "relative", step, [rank], distance)
