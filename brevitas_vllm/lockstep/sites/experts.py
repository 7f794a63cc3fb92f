"""The output of a block's routed experts, weighted and added up.

Float experts usually run in one fused kernel, so this is all that can be seen of them. Quantized
experts also have a linear site for each of their layers, which leaves only the sum to check here.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...numerics.bounds import compare_relative
from ..engine_run import EngineRun, by_token
from ..findings import Finding
from ..reference import Reference
from ..replay import Expected, Replay
from ..segment_model import routing_blocks
from .base import Site


def experts_site(block: int) -> str:
    return f"the experts of block {block}"


@dataclass(frozen=True)
class ExpertsCall:
    output: Tensor  # this rank's part of the sum
    routed_scaling_factor: float  # what vLLM multiplies the sum by afterwards


class ExpertsSite(Site):
    kind = "experts"
    call_type = ExpertsCall

    def __init__(self, block: int, run: EngineRun) -> None:
        super().__init__(experts_site(block), run, required=False)
        self._block = block

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        return (cls(block, run) for block in routing_blocks(reference.model))

    def _sum_over_ranks(self, step: int) -> Tensor:
        parts = [c.output.double() * c.routed_scaling_factor for c in self.calls[step].values()]
        return torch.stack(parts).sum(0)

    def attach(self, replay: Replay) -> None:
        outputs = by_token((self.token_indices(s), self._sum_over_ranks(s)) for s in self.calls)

        def use_engine_output(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            replay.keep(self.name, replay.token_indices, output)
            return outputs[replay.token_indices].to(output.dtype)

        replay.model.expert_blocks[self._block].experts.register_forward_hook(use_engine_output)

    def compare(self, expected: Expected) -> Iterator[Finding]:
        precise, bound = expected.precise[self.name], expected.bound(self.name)
        for step, ranks in self.calls.items():
            rows = precise[self.token_indices(step)]
            distance = compare_relative(self._sum_over_ranks(step), rows, bound)
            yield self.finding("output", "relative", step, ranks, distance)
