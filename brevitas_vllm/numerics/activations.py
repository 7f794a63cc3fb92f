"""Brevitas' activation quantizers.

Brevitas rounds to the input's dtype after every step, so the steps and their order are part of
the result. Do not fuse them, upcast them, or multiply by a reciprocal.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .sharding import Shard
from .specs import ActivationSpec, FloatFormat, Rounding, ScaleQuantizer, ScaleRule, Statistic
from .tensors import Quantized, expand_groups

# Joins a [tokens, n] tensor from every rank into [tokens, ranks * n].
Gather = Callable[[Tensor], Tensor]

_ROUND: dict[Rounding, Callable[[Tensor], Tensor]] = {
    "half_even": torch.round,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "toward_zero": torch.trunc,
    "dpu": lambda x: torch.where((x < 0) & (x - x.floor() == 0.5), x.ceil(), x.round()),
}


def _peak(values: Tensor) -> Tensor:
    """The first value of the largest magnitude, with its sign."""
    return values.gather(-1, values.abs().argmax(-1, keepdim=True))


def _extremes(values: Tensor) -> Tensor:
    return torch.stack([values.amin(-1), values.amax(-1)], dim=-1)


def _lowest(values: Tensor, zero: Tensor) -> Tensor:
    return values.amin(-1).clamp(max=zero)


_STATISTIC: dict[Statistic, Callable[[Tensor, Tensor], Tensor]] = {
    "absmax": lambda values, _: values.abs().amax(-1),
    "signed_absmax": lambda values, _: -_peak(values).squeeze(-1),
    "range": lambda values, zero: (values.amax(-1) - _lowest(values, zero)).abs(),
}


def _summarize(values: Tensor, rule: ScaleRule) -> Tensor:
    """Shrink the last dimension to the few values that decide the scale and the zero-point.

    Summarizing the ranks' joined summaries gives the whole row's, so ranks exchange nothing else.
    """
    if rule.statistic == "signed_absmax":
        return torch.cat([_peak(values), _extremes(values)], dim=-1)
    return _extremes(values)


def _in_groups(x: Tensor, group_size: int | None, shard: Shard) -> Tensor:
    """[tokens, groups, size]. Zeros pad the end of the row, as in Brevitas."""
    if group_size is None:
        return x.unsqueeze(1)
    before, after = shard.start % group_size, -shard.stop % group_size
    if before or after:
        # If another rank has the rest of a group, pad with a repeat, which changes no statistic.
        last = x[:, -1:] if shard.stop < shard.width else torch.zeros_like(x[:, -1:])
        x = torch.cat([x[:, :1].expand(-1, before), x, last.expand(-1, after)], dim=1)
    return torch.unflatten(x, 1, (-1, group_size))


def _complete_cut_groups(
    summary: Tensor, rule: ScaleRule, group_size: int | None, shard: Shard, gather: Gather
) -> Tensor:
    """Merges the other ranks' parts into the summaries of this shard's first and last group."""
    if group_size is None:
        return _summarize(gather(summary[:, 0]), rule).unsqueeze(1)
    pieces = gather(torch.cat([summary[:, 0], summary[:, -1]], dim=1)).split(
        summary.shape[2], dim=1
    )
    owners = shard.edge_groups(group_size)
    for local, group in ((0, owners[2 * shard.rank]), (-1, owners[2 * shard.rank + 1])):
        whole = [piece for piece, owner in zip(pieces, owners, strict=True) if owner == group]
        summary[:, local] = _summarize(torch.cat(whole, dim=1), rule)
    return summary


def _at_least(value: Tensor, minimum: float | None) -> Tensor:
    if minimum is None:
        return value
    magnitude = value.abs().clamp_min(minimum)
    return torch.where(value < 0, -magnitude, magnitude)


def _zero(like: Tensor, spec: ActivationSpec) -> Tensor:
    """Torch lets a float32 scalar widen another scalar, but not a tensor with dimensions."""
    widens = spec.granularity != "tensor" or spec.float32_scale
    return like.new_zeros((), dtype=torch.float32 if widens else like.dtype)


def _divided(values: Tensor, spec: ActivationSpec, rule: ScaleRule) -> Tensor:
    # CUDA turns division by a Python number into multiplication by its reciprocal.
    return _at_least(values, rule.minimum) / torch.full_like(_zero(values, spec), rule.divisor)


def before_scale_quantizer(statistics: Tensor, spec: ActivationSpec, rule: ScaleRule) -> Tensor:
    """What the rule's quantizer is given. Without a quantizer, that is the scale itself."""
    values = _at_least(statistics, rule.minimum) if rule.minimum_first else statistics
    if rule.power_of_two:
        values = 2.0 ** _ROUND[rule.power_of_two](values.log2() - rule.log2_offset)
    divides_later = rule.quantizer and rule.quantizer.before_division
    return values if divides_later else _divided(values, spec, rule)


def to_scale_codes(scaled: Tensor, quantizer: ScaleQuantizer) -> Tensor:
    codes = to_codes(scaled, quantizer)
    return _at_least(codes, quantizer.smallest_code if quantizer.nonzero else None)


def after_scale_quantizer(values: Tensor, spec: ActivationSpec, rule: ScaleRule) -> Tensor:
    """The scales, from what the rule's quantizer gave."""
    assert rule.quantizer is not None
    return _divided(values, spec, rule) if rule.quantizer.before_division else values


def _scale(
    statistics: Tensor, spec: ActivationSpec, rule: ScaleRule, global_scale: Tensor | None
) -> Tensor:
    values = before_scale_quantizer(statistics, spec, rule)
    if rule.quantizer is None:
        return values
    assert global_scale is not None, "quantized scales need their global scale"
    values = to_scale_codes(values / global_scale, rule.quantizer) * global_scale
    return after_scale_quantizer(values, spec, rule)


def to_codes(scaled: Tensor, spec: ActivationSpec | ScaleQuantizer) -> Tensor:
    element, round_ = spec.element, _ROUND[spec.rounding]
    if isinstance(element, FloatFormat):
        # The logarithm is rounded to the dtype, so this is not the exponent in the number's bits.
        exponent = (scaled.abs() + (spec.log2_guard or 0.0)).log2().floor()
        step = (exponent - element.mantissa_bits).clamp_min(element.min_step_exponent).exp2()
        codes = step * round_(scaled / step)
    else:
        codes = round_(scaled)
    return codes.clamp(element.min_value, element.max_value)


def dynamic_parameters(
    x: Tensor,
    spec: ActivationSpec,
    rule: ScaleRule,
    shard: Shard,
    gather: Gather | None,
    global_scale: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    summary = _summarize(_in_groups(x, spec.group_size, shard), rule)
    if shard.cuts(spec.group_size):
        assert gather is not None, "a shard that cuts a group needs the other ranks"
        summary = _complete_cut_groups(summary, rule, spec.group_size, shard, gather)
    if spec.granularity == "tensor" and len(x):
        summary = summary.flatten()
    zero = _zero(x, spec)
    scale = _scale(_STATISTIC[rule.statistic](summary, zero), spec, rule, global_scale)
    if spec.zero_point is None:
        return scale, None
    zero_point = -_lowest(summary, zero) / scale + spec.element.min_value
    return scale, to_codes(zero_point, spec) if spec.zero_point == "integer" else zero_point


def quantize(
    x: Tensor,
    spec: ActivationSpec,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    shard: Shard | None = None,
    gather: Gather | None = None,
) -> Quantized:
    """Give `x` [tokens, columns] the codes that Brevitas gives those columns of the whole row.

    A static quantizer takes its stored `scale` and `zero_point`. One with quantized scales takes
    their global scale as `scale`. `gather` is called once if the shard cuts a dynamic scale's
    group, and otherwise not at all.
    """
    shard = shard or Shard(x.shape[1])
    if spec.dynamic:
        scale, zero_point = dynamic_parameters(x, spec, spec.dynamic, shard, gather, scale)
    assert scale is not None, "a static quantizer needs its scale"
    scale = torch.atleast_2d(scale)
    zero_point = None if zero_point is None else torch.atleast_2d(zero_point)
    scaled = x / expand_groups(scale, spec.group_size, shard)
    if zero_point is not None:
        scaled = scaled + expand_groups(zero_point, spec.group_size, shard)
    return Quantized(to_codes(scaled, spec), scale, zero_point, spec.group_size, shard)
