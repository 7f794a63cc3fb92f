"""What a block of experts runs around its matmuls, on any device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.expert_activations import ExpertActivation
from .base import Routing
from .cpu import experts as cpu
from .gpu import experts as gpu
from .gpu.launch import runs_on


@dataclass(frozen=True)
class ExpertSteps:
    """Each takes one launch or one call. gpu/experts.py describes their arguments."""

    name: str
    route: Callable[..., tuple[Routing, list[Tensor]]]
    silu_and_mul: Callable[[Tensor], Tensor]
    combine: Callable[[Tensor, Tensor, Routing], Tensor]


TRITON_STEPS = ExpertSteps("triton_experts", gpu.route, gpu.silu_and_mul, gpu.combine)
CPU_STEPS = ExpertSteps("cpu_experts", cpu.route, ExpertActivation(), cpu.combine)


def steps_for(device: torch.device) -> ExpertSteps:
    """The CPU's matmuls take either's routing. Triton's, also if interpreted, need their own."""
    return CPU_STEPS if device.type == "cpu" and not runs_on(device) else TRITON_STEPS


def multiply_pairs(x: Tensor, factors: Tensor, routing: Routing) -> Tensor:
    """Multiplies each pair's row of `x` by its expert's row of `factors`, as Brevitas does.

    `x` has a row for each token or for each pair. The last row of `factors` is for other ranks.
    """
    own = factors.index_select(0, routing.expert_of_pair).view(len(x), -1, x.shape[1])
    return (x[:, None] * own).flatten(0, 1)
