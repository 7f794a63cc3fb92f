"""The output of a block's routed experts, weighted and added up.

Float experts usually run in one fused kernel, so this is all that can be seen of them. Quantized
experts also have a linear site for each of their layers, which leaves only the sum to check here.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..findings import Finding
from ..ops import Actual
from ..recordings.engine_run import EngineRun
from ..reference_pass import ReferencePass
from ..references.reference import Reference
from ..references.runner import ReferenceRunner, routing_blocks
from .base import Site


def experts_site(block: int) -> str:
    return f"the experts of block {block}"


@dataclass(frozen=True)
class ExpertsCall:
    output: Tensor  # this rank's part of the sum
    routed_scaling_factor: float  # what vLLM multiplies the sum by afterwards
    experts: tuple[int, ...] = ()  # those of which this rank has a part, or all


class ExpertsSite(Site):
    kind = "experts"

    def __init__(self, block: int, run: EngineRun) -> None:
        super().__init__(experts_site(block), run, required=False)
        self._block = block

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        blocks = routing_blocks(reference.model)
        return (cls(block, run) for block in blocks if block not in reference.method_blocks)

    def _sum_over_ranks(self, rows: Tensor) -> Tensor:
        parts = [
            self.gather(rows, rank, lambda call: call.output).double() * first.routed_scaling_factor
            for rank, first in self.first_calls.items()
        ]
        return torch.stack(parts).sum(0)

    def attach(self, reference: ReferencePass) -> None:
        def use_engine_output(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            reference.offer(self.name, output)
            return self._sum_over_ranks(reference.batch.rows).to(output.dtype)

        reference.model.expert_blocks[self._block].experts.register_forward_hook(use_engine_output)

    def actual(self, rows: Tensor, part: str) -> Iterator[Actual]:
        yield tuple(self.first_calls), self._sum_over_ranks(rows), slice(None)

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        return self.compare_op("output")
