"""A rank's experts as two grouped matmuls, which a CUDA graph can capture.

The same kernels launch whatever the routing is. That needs all experts to share one plain scheme.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.base import Grouping, Routing
from ...kernels.choice import choose_grouped_kernel, choose_quantizer, is_sound
from ...kernels.gpu.experts import combine, expert_map, route, silu_and_mul
from ...kernels.probe import experts_fault
from ...numerics.activations import Gather
from ...numerics.expert_activations import ExpertActivation
from ...numerics.linear import packed_weight
from ...numerics.sharding import Shard
from ...numerics.specs import Scheme
from ...numerics.tensors import Quantized
from ..kernels import times_folder
from .logical_layer import LogicalLayer

# For each expert, its layers in one of the two matmuls: gate and up, or down.
LayersByExpert = Sequence[Sequence[LogicalLayer]]
_STATIC = "input_scale", "input_zero_point"
_SWIGLU = ExpertActivation()


def _static_values(experts: LayersByExpert) -> list[Tensor]:
    """Any static scales, and any zero-points. Other ranks' experts get one more, of any value."""
    names = [name for name in _STATIC if name in experts[0][0].extras]
    return [torch.stack([own[0].extras[name] for own in (*experts, experts[0])]) for name in names]


def _biases(experts: LayersByExpert, shard: Shard) -> Tensor | None:
    """A row for each expert, and one for other ranks' experts. Only one partial sum may have it."""
    if not experts[0][0].layer.bias or shard.rank:
        return None
    rows = ([x.tensors["added_bias"][:, 0] for x in own] for own in (*experts, experts[0]))
    return torch.stack([torch.cat(row) for row in rows])


class GroupedLinear(nn.Module):
    biases: Tensor | None

    def __init__(self, experts: LayersByExpert, kernel: Any, shard: Shard, gather: Gather) -> None:
        super().__init__()
        first = experts[0][0]
        self.kernel, self.shard = kernel, shard
        self.output_slices = [[logical.output_slice for logical in layers] for layers in experts]
        self.static_count = sum(name in first.extras for name in _STATIC)
        self.register_buffer("biases", _biases(experts, shard), persistent=False)
        self.quantizer = None
        if spec := first.layer.scheme.input:
            sample = first.float_tensor
            quantizer = choose_quantizer(spec, shard, sample.dtype, sample.device)
            self.quantizer = quantizer(spec, shard, gather)
            self.quantizer.with_values = not kernel.takes_codes

    @property
    def kernel_names(self) -> tuple[str, ...]:
        return *([self.quantizer.name] if self.quantizer else []), f"grouped {self.kernel.name}"

    def forward(
        self,
        x: Tensor,
        routing: Routing,
        scale: Tensor | None = None,
        zero_point: Tensor | None = None,
    ) -> Tensor:
        """From a row for each token, or for each pair, to a row for each pair."""
        operand: Tensor | Quantized = x
        if self.quantizer is not None:
            # A dynamic quantizer gives a token the same codes for all of its experts.
            if scale is not None and len(x) < routing.pairs:
                x = x[:, None].expand(-1, routing.pairs // len(x), -1).flatten(0, 1)
            operand = self.quantizer(x, scale, zero_point)
        output: Tensor = self.kernel(operand, None, routing)
        return output if self.biases is None else output + self.biases[routing.expert_of_pair]


class GroupedExperts(nn.Module):
    local_ids: Tensor
    static_values: Tensor | None
    kept_on_reload = ("adapters",)

    def __init__(
        self,
        matmuls: Sequence[GroupedLinear],
        local_ids: Tensor,
        static_values: Tensor | None,
        activation: ExpertActivation,
        weights_inputs: bool,
    ) -> None:
        super().__init__()
        self.gate_up, self.down = matmuls
        # Only the usual activation has a program. The others take a launch for each of their steps.
        self.activation = silu_and_mul if activation == _SWIGLU else activation
        self.weights_inputs = weights_inputs
        self.adapters = nn.ModuleDict()  # With LoRA on, it gets `gate_up` and `down`.
        self.register_buffer("local_ids", local_ids, persistent=False)
        self.register_buffer("static_values", static_values, persistent=False)

    def _adapted(self, name: str, x: Tensor, output: Tensor, top_k: int, experts: Tensor) -> Tensor:
        """`output` has a row for each pair, and `x` for each token or for each pair."""
        if name not in self.adapters:
            return output
        pairs = torch.arange(len(output), device=x.device)
        x = x if len(x) == len(output) else x[pairs // top_k]
        adapted: Tensor = self.adapters[name](x, output, pairs // top_k, experts)
        return adapted

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        if not len(x):
            return torch.empty_like(x)
        experts, split = len(self.down.output_slices), self.gate_up.static_count
        routing, static = route(topk_ids, self.local_ids, experts, self.static_values)
        if self.weights_inputs:
            x = (x[:, None] * topk_weights[..., None].to(x.dtype)).flatten(0, 1)
            topk_weights = torch.ones_like(topk_weights)
        rows = topk_ids.shape[1], routing.expert_of_pair
        hidden = self._adapted("gate_up", x, self.gate_up(x, routing, *static[:split]), *rows)
        hidden = self.activation(hidden)
        output = self._adapted("down", hidden, self.down(hidden, routing, *static[split:]), *rows)
        return combine(output, topk_weights, routing)


def _grouped_linear(
    experts: LayersByExpert, top_k: int, shard: Shard, gather: Gather
) -> GroupedLinear | None:
    layers, first = [logical for own in experts for logical in own], experts[0][0]
    weight_spec, input_spec = first.layer.scheme.weight, first.layer.scheme.input
    plain = Scheme(weight_spec, input_spec)
    if (
        weight_spec is None
        or weight_spec.group_dim == 0
        or (input_spec and (input_spec.depends_on_batch or input_spec.float32_scale))
        or any((x.layer.scheme, x.layer.bias) != (plain, first.layer.bias) for x in layers)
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
    grouping = Grouping(len(experts), 1 if input_spec and not input_spec.dynamic else top_k)
    kernel = choose_grouped_kernel(weight, input_spec, grouping, times_folder())
    return None if kernel is None else GroupedLinear(experts, kernel, shard, gather)


def group_experts(
    experts: Mapping[int, Sequence[Sequence[LogicalLayer]]],
    num_experts: int,
    top_k: int,
    shards: Sequence[Shard],
    gather: Gather,
    activation: ExpertActivation = _SWIGLU,
    weights_inputs: bool = False,
) -> GroupedExperts | None:
    """None if no kernel can group them. `experts` has this rank's w13 and w2, by global id."""
    matmuls, static = [], []
    by_matmul = zip(*experts.values(), strict=True)
    pairs = 1 if weights_inputs else top_k, 1
    for layers, pairs_per_row, shard in zip(by_matmul, pairs, shards, strict=True):
        if (grouped := _grouped_linear(layers, pairs_per_row, shard, gather)) is None:
            return None
        matmuls.append(grouped)
        static += _static_values(layers)
    sample, widths = layers[0][0].float_tensor, tuple(shard.size for shard in shards)
    local_ids = expert_map(list(experts), num_experts, sample.device)
    table = torch.stack(static) if static else None
    case = len(experts), len(static), widths, sample.dtype, sample.device
    probe = partial(experts_fault, local_ids, len(experts), table, widths, sample.dtype)
    if not is_sound("triton_experts", case, f"{len(experts)} experts", probe):
        return None
    return GroupedExperts(matmuls, local_ids, table, activation, weights_inputs)
