"""Weights, inputs and routings in the format of a real layer, for probing and timing kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from ..numerics.activations import quantize
from ..numerics.packing import code_table, pack
from ..numerics.samples import sample_rows
from ..numerics.sharding import Shard
from ..numerics.specs import ActivationSpec
from ..numerics.tensors import PackedWeight, Quantized
from .base import Routing
from .byte_codes import byte_codes, byte_dtype
from .experts import steps_for
from .gpu.experts import expert_map

# A prime, so that repeating these rows does not line up with any kernel's tiles.
ROWS = 23
# This many of them have the same weight in their first and their last column.
TIED_ROWS = 6


def traits(weight: PackedWeight) -> tuple[bool, ...]:
    """What a kernel may be chosen or compiled for, among the weight's values."""
    scales = weight.has_mx_scales, weight.has_short_scales, bool((weight.scale < 0).any())
    return weight.has_whole_zero_points, *scales


def weight_like(like: PackedWeight) -> PackedWeight:
    """`ROWS` rows with the format and the `traits` of `like`.

    The first have the largest code, the smallest, and the two in turn. The others are random.
    """
    spec, columns, random = like.spec, like.shard.size, torch.Generator().manual_seed(0)
    whole_zero_points, mx_scales, short_scales, negative_scales = traits(like)
    with torch.device("cpu"):
        table = code_table(spec.element, torch.float64, torch.device("cpu"))
        in_range = (table >= spec.element.min_value) & (table <= spec.element.max_value)
        valid = in_range.nonzero()[:, 0]
        valid = valid[table[valid].argsort()]
        choice = torch.randint(len(valid), (ROWS, columns), generator=random)
        choice[0], choice[1], choice[2] = -1, 0, -(torch.arange(columns) % 2)
        noise = torch.rand(2, ROWS, like.scale.shape[1], generator=random, dtype=torch.float32)
        choice[:TIED_ROWS, -1] = choice[:TIED_ROWS, 0]
        noise[:, :TIED_ROWS, -1] = noise[:, :TIED_ROWS, 0]
        row_group = None if like.row_group is None else torch.arange(ROWS).to(like.row_group)
    scale = (1 + 3 * noise[0]) / max(spec.element.max_value, 1) / 32
    scale = scale.log2().round().exp2() if mx_scales else scale
    if short_scales:
        step = (scale.log2().floor() - 3).exp2()
        scale = (scale / step).round() * step
    scale[::2] *= -1 if negative_scales else 1
    zero_point = noise[1] * spec.element.max_value
    zero_point = zero_point.round() if whole_zero_points else zero_point
    # A kernel may round a weight in one column and not in another, so the tied ones must be exact.
    tied = slice(TIED_ROWS), [0, -1]
    scale[tied] = scale[tied].sign() * scale[tied].abs().log2().round().exp2()
    zero_point[tied] = zero_point[tied].round()
    return replace(
        like,
        packed=pack(valid[choice], spec.element.bits).to(like.packed.device),
        scale=scale.to(like.scale),
        zero_point=None if like.zero_point is None else zero_point.to(like.scale),
        row_group=row_group,
    )


def input_rows(columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Two constant rows, whose products add up without cancelling, and then `sample_rows`."""
    with torch.device("cpu"):
        extremes = torch.tensor([[4.0], [-4.0]], dtype=dtype).expand(-1, columns)
        return torch.cat([extremes, sample_rows(columns, dtype)]).to(device)


def static_parameters(spec: ActivationSpec, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if not spec.stores_scale:
        return None, None
    dtype = torch.float32 if spec.float32_scale else like.dtype
    if quantizer := spec.scale_quantizer:
        # The scales of the sample's ordinary rows are then in range, and its extremes are not.
        largest = 200 / (1 if quantizer.before_division else spec.element.max_value)
        return like.new_tensor(largest / quantizer.element.max_value, dtype=dtype), None
    numbers = 3 / spec.element.max_value, 1.0 if spec.zero_point == "integer" else 1.3
    scale, zero_point = like.new_tensor(numbers, dtype=dtype)
    return scale, zero_point if spec.zero_point else None


def operand(
    x: Tensor, spec: ActivationSpec | None, shard: Shard, takes_codes: bool
) -> Tensor | Quantized:
    """What a fused quantizer gives a kernel for `x`, if all other ranks have the same."""
    if spec is None:
        return x
    static = static_parameters(spec, x)
    given = quantize(x, spec, *static, shard=shard, gather=lambda t: t.repeat(1, shard.ranks))
    if takes_codes and not x.is_cpu and not spec.group_size and byte_dtype(spec.element):
        return byte_codes(given, spec.element)
    return given


def one_hot(columns: Tensor, like: Tensor | Quantized) -> Tensor | Quantized:
    """An operand with the value 1 at each token's column, and 0 elsewhere."""
    codes = like.codes if isinstance(like, Quantized) else like
    hot = torch.zeros_like(codes).scatter_(1, columns[:, None].to(codes.device), 1)
    if not isinstance(like, Quantized):
        return hot
    zero_point = None if like.zero_point is None else torch.zeros_like(like.zero_point)
    return replace(like, codes=hot, scale=torch.ones_like(like.scale), zero_point=zero_point)


def between_outliers(columns: Tensor, like: Tensor | Quantized, size: int) -> Tensor | Quantized:
    """`one_hot`, with `size` in the first column and `-size` in the last.

    Their products cancel in the first `TIED_ROWS` rows of a weight.
    """
    x = one_hot(columns, like)
    codes = x.codes if isinstance(x, Quantized) else x
    codes[:, 0], codes[:, -1] = size, -size
    return x


def routing_of(expert_of_pair: Tensor, experts: int, device: torch.device) -> Routing:
    local_ids = expert_map(range(experts), experts, device)
    return steps_for(device).route(expert_of_pair.to(device), local_ids, experts)[0]
