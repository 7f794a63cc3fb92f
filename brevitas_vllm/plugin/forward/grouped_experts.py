"""A rank's experts as grouped matmuls, which a CUDA graph can capture.

The same kernels launch whatever the routing is. That needs all experts to share their schemes.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from ...kernels.base import Routing
from ...kernels.choice import is_sound
from ...kernels.experts import steps_for
from ...kernels.gpu.experts import expert_map
from ...kernels.probe import experts_fault
from ...numerics.activations import Gather
from ...numerics.expert_activations import ExpertActivation
from ...numerics.sharding import Shard
from .grouped_linear import GroupedLinear, grouped_linear, split_by_operand, static_values
from .logical_layer import LogicalLayer

_SWIGLU = ExpertActivation()


def _multiply(
    matmuls: Sequence[GroupedLinear], x: Tensor, routing: Routing, static: Iterator[Tensor]
) -> Tensor:
    outputs: list[Tensor] = [own(x, routing, *islice(static, own.static_count)) for own in matmuls]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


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
        """The last of `matmuls` is for down. Gate and up share one, or have one each."""
        super().__init__()
        # A plain list is quicker to loop over, and the ModuleList makes them submodules.
        self.matmuls, self._registered = list(matmuls), nn.ModuleList(matmuls)
        self._steps = steps_for(local_ids.device)
        # Only the usual activation has a program. The others take a launch for each of their steps.
        self.activation = self._steps.silu_and_mul if activation == _SWIGLU else activation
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
        steps, experts = self._steps, len(self.matmuls[0].output_slices)
        routing, values = steps.route(topk_ids, self.local_ids, experts, self.static_values)
        if self.weights_inputs:
            x = (x[:, None] * topk_weights[..., None].to(x.dtype)).flatten(0, 1)
            topk_weights = torch.ones_like(topk_weights)
        rows, static = (topk_ids.shape[1], routing.expert_of_pair), iter(values)
        hidden = _multiply(self.matmuls[:-1], x, routing, static)
        hidden = self.activation(self._adapted("gate_up", x, hidden, *rows))
        output = _multiply(self.matmuls[-1:], hidden, routing, static)
        return steps.combine(self._adapted("down", hidden, output, *rows), topk_weights, routing)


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
    for fused, pairs_per_row, shard in zip(by_matmul, pairs, shards, strict=True):
        for layers in split_by_operand(fused):
            if (grouped := grouped_linear(layers, pairs_per_row, shard, gather)) is None:
                return None
            matmuls.append(grouped)
            static += static_values(layers)
    sample, widths = layers[0][0].float_tensor, tuple(shard.size for shard in shards)
    local_ids = expert_map(list(experts), num_experts, sample.device)
    table = torch.stack(static) if static else None
    case = len(experts), len(static), widths, sample.dtype, sample.device
    steps = steps_for(sample.device)
    probe = partial(experts_fault, steps, local_ids, len(experts), table, widths, sample.dtype)
    if not is_sound(steps.name, case, f"{len(experts)} experts", probe):
        return None
    return GroupedExperts(matmuls, local_ids, table, activation, weights_inputs)
