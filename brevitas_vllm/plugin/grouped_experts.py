"""A rank's experts as two grouped products, with no step that depends on the routing.

That is what a CUDA graph can capture. It takes experts that share one plain scheme.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ..kernels.base import Kernel
from ..kernels.choice import choose_grouped_kernel, choose_quantizer
from ..numerics.activations import Gather
from ..numerics.linear import packed_weight
from ..numerics.sharding import Shard
from ..numerics.specs import Scheme
from ..numerics.tensors import Quantized
from .shard_loader import LogicalLayer

# For each expert, its layers in one of the two products.
Half = Sequence[Sequence[LogicalLayer]]
_STATIC = "input_scale", "input_zero_point"


class GroupedLinear(nn.Module):
    input_scale: Tensor | None
    input_zero_point: Tensor | None

    def __init__(self, half: Half, kernel: Kernel, shard: Shard, gather: Gather) -> None:
        super().__init__()
        first = half[0][0]
        self.kernel, self.shard = kernel, shard
        self.places = [[member.place for member in members] for members in half]
        self.quantizer = None
        if spec := first.layer.scheme.input:
            kind = choose_quantizer(spec, shard, first.like.dtype, first.like.device)
            self.quantizer = kind(spec, shard, gather)
            self.quantizer.with_values = not kernel.takes_codes
        for name in _STATIC:
            # One more, for the tokens of other ranks' experts.
            each = [own[0].extras[name] for own in (*half, half[0]) if name in first.extras]
            self.register_buffer(name, torch.stack(each)[:, None] if each else None, False)

    @property
    def kernel_names(self) -> tuple[str, ...]:
        return *([self.quantizer.name] if self.quantizer else []), f"grouped {self.kernel.name}"

    def forward(self, x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        """`x` is sorted by its rows' `experts`."""
        operand: Tensor | Quantized = x
        if self.quantizer is not None:
            static = self.input_scale, self.input_zero_point
            operand = self.quantizer(x, *(None if t is None else t[experts] for t in static))
        output: Tensor = self.kernel(operand, None, ends)
        return output


class GroupedExperts(nn.Module):
    own_number: Tensor

    def __init__(self, gate_up: GroupedLinear, down: GroupedLinear, own_number: Tensor) -> None:
        super().__init__()
        self.gate_up, self.down = gate_up, down
        self.register_buffer("own_number", own_number, persistent=False)

    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        experts, order = self.own_number[chosen.flatten()].sort(stable=True)
        each = torch.arange(len(self.down.places), device=x.device)
        ends = torch.searchsorted(experts, each, right=True)
        gate, up = self.gate_up(x[order // chosen.shape[1]], experts, ends).chunk(2, dim=1)
        outputs = self.down(silu(gate) * up, experts, ends)
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs)
        weighted = by_token.view(*chosen.shape, x.shape[1]).float() * weights[..., None]
        return weighted.sum(1).to(x.dtype)


def _grouped(half: Half, shard: Shard, gather: Gather) -> GroupedLinear | None:
    members, first = [member for own in half for member in own], half[0][0]
    weight, inputs = first.layer.scheme.weight, first.layer.scheme.input
    plain = Scheme(weight, inputs)
    if (
        weight is None
        or weight.group_dim == 0
        or (inputs and (inputs.depends_on_batch or inputs.float32_scale))
        or any(member.layer.scheme != plain or member.layer.bias for member in members)
        or not all(
            torch.equal(own[0].extras[k], own[-1].extras[k]) for own in half for k in first.extras
        )
    ):
        return None
    tensors = {key: torch.cat([member.tensors[key] for member in members]) for key in first.tensors}
    kernel = choose_grouped_kernel(packed_weight(weight, tensors, shard), inputs, len(half))
    return None if kernel is None else GroupedLinear(half, kernel, shard, gather)


def group_experts(
    experts: Mapping[int, Sequence[Sequence[LogicalLayer]]],
    count: int,
    shards: Sequence[Shard],
    gather: Gather,
) -> GroupedExperts | None:
    """None unless a kernel can group this rank's `experts`, which are some of `count`."""
    halves = []
    for half, shard in zip(zip(*experts.values(), strict=True), shards, strict=True):
        if (grouped := _grouped(half, shard, gather)) is None:
            return None
        halves.append(grouped)
    # The last entry is for the number -1, which vLLM gives to the padding of a batch.
    own_number = torch.full((count + 1,), len(experts), device="cpu")
    own_number[list(experts)] = torch.arange(len(experts), device="cpu")
    device = next(halves[0].buffers()).device
    return GroupedExperts(halves[0], halves[1], own_number.to(device))
