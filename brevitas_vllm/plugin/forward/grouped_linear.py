"""One matmul of all of a rank's experts, with the transforms and the quantizer before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.base import Grouping, Routing
from ...kernels.choice import choose_grouped_kernel, choose_quantizer
from ...kernels.experts import multiply_pairs
from ...numerics.activations import Gather
from ...numerics.linear import packed_weight
from ...numerics.sharding import Shard
from ...numerics.specs import Multiplier, Rotation, Scheme
from ...numerics.tensors import Quantized
from ...numerics.transforms import needs_whole_row
from ..kernels import times_folder
from .activation_ops import TransformOp, local_features, transform_ops
from .logical_layer import LogicalLayer

# For each expert, its layers in one matmul: gate and up, or one of them, or down.
LayersByExpert = Sequence[Sequence[LogicalLayer]]
_STATIC = "input_scale", "input_zero_point"


def _stacked(values: Sequence[Tensor]) -> Tensor:
    """A row for each expert. Other ranks' experts get one more, of any value."""
    return torch.stack([*values, values[0]])


def static_values(experts: LayersByExpert) -> list[Tensor]:
    """Any static or global scales, and any zero-points."""
    names = [name for name in _STATIC if name in experts[0][0].extras]
    return [_stacked([own[0].extras[name] for own in experts]) for name in names]


def _biases(experts: LayersByExpert, shard: Shard) -> Tensor | None:
    """The ranks' partial sums are added up, so only one of them may have the bias."""
    if not experts[0][0].layer.bias or shard.rank:
        return None
    return _stacked([torch.cat([x.tensors["added_bias"][:, 0] for x in own]) for own in experts])


class ExpertMultipliers(nn.Module):
    """Multiplies each pair's row by the factors of its expert."""

    factors: Tensor

    def __init__(self, ops: Sequence[TransformOp]) -> None:
        super().__init__()
        self.result_shard = ops[0].result_shard
        self.register_buffer("factors", _stacked([op.tensor for op in ops]), persistent=False)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        """From a row for each token, or for each pair, to a row for each pair."""
        return multiply_pairs(x, self.factors, routing)


def _grouped_ops(experts: LayersByExpert, shard: Shard, gather: Gather) -> list[nn.Module]:
    """Each expert has its own multipliers, and all share the first one's other ops."""
    by_expert: list[Any] = [transform_ops(own[0], shard, gather) for own in experts]
    return [
        ExpertMultipliers(ops) if isinstance(ops[0], TransformOp) and not ops[0].kernel else ops[0]
        for ops in zip(*by_expert, strict=True)
    ]


class GroupedLinear(nn.Module):
    biases: Tensor | None

    def __init__(self, experts: LayersByExpert, kernel: Any, shard: Shard, gather: Gather) -> None:
        super().__init__()
        first, scheme = experts[0][0], experts[0][0].layer.scheme
        self.kernel, self.scheme, self.shard = kernel, scheme, shard
        self.output_slices = [[logical.output_slice for logical in layers] for layers in experts]
        self.static_count = sum(name in first.extras for name in _STATIC)
        self.register_buffer("biases", _biases(experts, shard), persistent=False)
        self.ops = nn.ModuleList(_grouped_ops(experts, shard, gather))
        self._padded = shard.resized(first.layer.padded_in_features)
        self._is_gathered = needs_whole_row(scheme.transforms, shard)
        self.quantizer = None
        if spec := scheme.input:
            sample = first.float_tensor
            given = Shard(self._padded.width) if self._is_gathered else self._padded
            quantizer = choose_quantizer(spec, given, sample.dtype, sample.device)
            self.quantizer = quantizer(spec, given, gather)
            self.quantizer.with_values = not kernel.takes_codes

    @property
    def kernel_names(self) -> tuple[str, ...]:
        """The kernels of any rotations, of the quantizer and of the matmul, in that order."""
        before = *(getattr(op, "kernel", None) for op in self.ops), self.quantizer
        return *(kernel.name for kernel in before if kernel), f"grouped {self.kernel.name}"

    def forward(
        self,
        x: Tensor,
        routing: Routing,
        scale: Tensor | None = None,
        zero_point: Tensor | None = None,
    ) -> Tensor:
        """From a row for each token, or for each pair, to a row for each pair."""
        for op in self.ops:
            x = op(x, routing) if isinstance(op, ExpertMultipliers) else op(x)
        operand: Tensor | Quantized
        if self.quantizer is None:
            operand = local_features(x, self._padded)
        else:
            # Without a stored scale, a token has the same codes for all of its experts.
            if scale is not None and len(x) < routing.pairs:
                x = x[:, None].expand(-1, routing.pairs // len(x), -1).flatten(0, 1)
            operand = self.quantizer(x, scale, zero_point)
            operand = operand.take(self._padded) if self._is_gathered else operand
        output: Tensor = self.kernel(operand, None, routing)
        return output if self.biases is None else output + self.biases[routing.expert_of_pair]


def _is_groupable(scheme: Scheme) -> bool:
    spec = scheme.input
    return (
        scheme.weight is not None
        and scheme.weight.group_dim == 1
        and not (scheme.low_rank or scheme.output)
        and not (spec and (spec.depends_on_batch or spec.float32_scale))
    )


def _are_alike(a: LogicalLayer, b: LogicalLayer, extras: Sequence[str]) -> bool:
    is_same_kind = (a.layer.scheme, a.layer.bias) == (b.layer.scheme, b.layer.bias)
    return is_same_kind and all(torch.equal(a.extras[name], b.extras[name]) for name in extras)


def split_by_operand(experts: LayersByExpert) -> list[LayersByExpert]:
    """Gate and up share a matmul only if they have equal transforms and static scales."""
    if all(_are_alike(own[0], x, list(x.extras)) for own in experts for x in own[1:]):
        return [experts]
    return [[[logical] for logical in layers] for layers in zip(*experts, strict=True)]


def grouped_linear(
    experts: LayersByExpert, top_k: int, shard: Shard, gather: Gather
) -> GroupedLinear | None:
    """None if no kernel can group these layers. Each row of the input has `top_k` pairs."""
    layers, first = [logical for own in experts for logical in own], experts[0][0]
    scheme = first.layer.scheme
    rotations = [f"transform_{i}" for i, x in enumerate(scheme.transforms) if type(x) is Rotation]
    if not (_is_groupable(scheme) and all(_are_alike(first, x, rotations) for x in layers)):
        return None
    assert scheme.weight
    tensors = {key: torch.cat([x.tensors[key] for x in layers]) for key in first.tensors}
    weight = packed_weight(scheme.weight, tensors, shard.resized(first.layer.padded_in_features))
    # Each expert has its own multipliers and stored scales, so those give a row for each pair.
    by_pair = Multiplier() in scheme.transforms or (scheme.input and scheme.input.stores_scale)
    grouping = Grouping(len(experts), 1 if by_pair else top_k)
    kernel = choose_grouped_kernel(weight, scheme.input, grouping, times_folder())
    return None if kernel is None else GroupedLinear(experts, kernel, shard, gather)
