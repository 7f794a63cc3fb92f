"""A rank's experts as two grouped matmuls, which a CUDA graph can capture.

The same kernels launch whatever the routing is. That needs all experts to share one plain scheme.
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
from .logical_layer import LogicalLayer

# For each expert, its layers in one of the two matmuls: gate and up, or down.
LayersByExpert = Sequence[Sequence[LogicalLayer]]


class GroupedLinear(nn.Module):
    input_scale: Tensor | None
    input_zero_point: Tensor | None

    def __init__(
        self, experts: LayersByExpert, kernel: Kernel, shard: Shard, gather: Gather
    ) -> None:
        super().__init__()
        first = experts[0][0]
        self.kernel, self.shard = kernel, shard
        self.output_slices = [[logical.output_slice for logical in layers] for layers in experts]
        self.quantizer = None
        if spec := first.layer.scheme.input:
            sample = first.float_tensor
            quantizer = choose_quantizer(spec, shard, sample.dtype, sample.device)
            self.quantizer = quantizer(spec, shard, gather)
            self.quantizer.with_values = not kernel.takes_codes
        for name in "input_scale", "input_zero_point":
            # Tokens for other ranks' experts get one more entry, whose value does not matter.
            padded = [*experts, experts[0]] if name in first.extras else []
            values = [layers[0].extras[name] for layers in padded]
            self.register_buffer(name, torch.stack(values)[:, None] if values else None, False)

    @property
    def kernel_names(self) -> tuple[str, ...]:
        return *([self.quantizer.name] if self.quantizer else []), f"grouped {self.kernel.name}"

    def forward(self, x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        """The rows of `x` are sorted by their `experts`, and `ends` is where each expert's end."""
        operand: Tensor | Quantized = x
        if self.quantizer is not None:
            static = self.input_scale, self.input_zero_point
            operand = self.quantizer(x, *(None if t is None else t[experts] for t in static))
        output: Tensor = self.kernel(operand, None, ends)
        return output


class GroupedExperts(nn.Module):
    expert_map: Tensor

    def __init__(self, gate_up: GroupedLinear, down: GroupedLinear, expert_map: Tensor) -> None:
        """`expert_map` takes global ids to local ones. Other ranks' experts map past the last."""
        super().__init__()
        self.gate_up, self.down = gate_up, down
        self.register_buffer("expert_map", expert_map, persistent=False)

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        experts, order = self.expert_map[topk_ids.flatten()].sort(stable=True)
        local_ids = torch.arange(len(self.down.output_slices), device=x.device)
        ends = torch.searchsorted(experts, local_ids, right=True)
        gate, up = self.gate_up(x[order // topk_ids.shape[1]], experts, ends).chunk(2, dim=1)
        outputs = self.down(silu(gate) * up, experts, ends)
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs)
        weighted = by_token.view(*topk_ids.shape, x.shape[1]).float() * topk_weights[..., None]
        return weighted.sum(1).to(x.dtype)


def _grouped_linear(experts: LayersByExpert, shard: Shard, gather: Gather) -> GroupedLinear | None:
    layers, first = [logical for own in experts for logical in own], experts[0][0]
    weight_spec, input_spec = first.layer.scheme.weight, first.layer.scheme.input
    plain = Scheme(weight_spec, input_spec)
    if (
        weight_spec is None
        or weight_spec.group_dim == 0
        or (input_spec and (input_spec.depends_on_batch or input_spec.float32_scale))
        or any(logical.layer.scheme != plain or logical.layer.bias for logical in layers)
        # An expert's gate and up share one quantized input, so their static scales must be equal.
        or not all(
            torch.equal(own[0].extras[name], own[-1].extras[name])
            for own in experts
            for name in first.extras
        )
    ):
        return None
    tensors = {key: torch.cat([x.tensors[key] for x in layers]) for key in first.tensors}
    weight = packed_weight(weight_spec, tensors, shard)
    kernel = choose_grouped_kernel(weight, input_spec, len(experts))
    return None if kernel is None else GroupedLinear(experts, kernel, shard, gather)


def group_experts(
    experts: Mapping[int, Sequence[Sequence[LogicalLayer]]],
    num_experts: int,
    shards: Sequence[Shard],
    gather: Gather,
) -> GroupedExperts | None:
    """None if no kernel can group them. `experts` has this rank's w13 and w2, by global id."""
    matmuls = []
    for layers, shard in zip(zip(*experts.values(), strict=True), shards, strict=True):
        if (grouped := _grouped_linear(layers, shard, gather)) is None:
            return None
        matmuls.append(grouped)
    # The last entry is for the id -1, which vLLM gives to the padding of a batch.
    expert_map = torch.full((num_experts + 1,), len(experts), device="cpu")
    expert_map[list(experts)] = torch.arange(len(experts), device="cpu")
    device = next(matmuls[0].buffers()).device
    return GroupedExperts(matmuls[0], matmuls[1], expert_map.to(device))
