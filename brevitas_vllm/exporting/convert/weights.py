"""Quantizes a stored weight and bias as Brevitas does. The export has only their scales."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...checkpoint.dtypes import dtype_name
from ...numerics.linear import packed_weight
from ...numerics.packing import code_table, pack, to_patterns
from ...numerics.sharding import Shard
from ...numerics.specs import Element, IntFormat, Rounding, WeightSpec
from ...numerics.tensors import expand_groups
from ...refusals import REFUSALS
from .context import EXPORT_DIRECTLY, ConvertContext
from .options import LEARNED
from .records import ROUNDINGS, QuantizerRecord
from .rules import Match, WeightScaleRule, find_rule, recover_whole_zero_point
from .scales import Recovered, is_whole, recover_scale, recover_zero_point, rounded

# A block of rows has about this many weights, so that the temporaries stay small.
_BLOCK = 1 << 20
_SAMPLED_ROWS = 16
# Brevitas' learned roundings. Each takes values in units of one step, and the learned offsets.
_LEARNED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "learned_identity": lambda x, p: (x + p.clamp(-0.5, 0.5)).round(),
    "learned_sigmoid": lambda x, p: x.floor() + (p > 0),
    "learned_hard_sigmoid": lambda x, p: x.floor() + (p.sigmoid() * (1.1 + 0.1) - 0.1 > 0.5),
}
_DOUBTS = {
    "unrelated": "Weight scales are not those of the stored weights' extremes, as after GPTQ or a "
    "scale search; if there was none, brevitas_config.json may belong to other weights",
    "recomputed": "Assumed weight scales were computed from {dtype} weights in each call, as after "
    "AWQ; if the model was quantized in float32, pass --dtype float32",
    "rounded": "Not exact: no {dtype} model has these weight scales or zero-points, so they are "
    "rounded; if the model was quantized in float32, pass --dtype float32",
    "whole": "Not exact: integer zero-points of weights were rounded anew in float32, and some may "
    "have been one step away in {dtype}; only `brevitas_vllm.export` can tell",
    "quantized": "Not exact: weight scales look quantized. If Brevitas quantized them in each "
    "call, it did so anew in float32, and some may have been one step away in {dtype}; only "
    "`brevitas_vllm.export` can tell",
    "midmax": "Not exact: midmax scales of weights were rounded anew in float32, and some may have "
    "been one step away in {dtype}; only `brevitas_vllm.export` can tell",
}


@dataclass(frozen=True)
class ConvertedWeight:
    spec: WeightSpec
    tensors: dict[str, Tensor]
    scale: Tensor  # as Brevitas computed it, before it is repeated for each row
    rule: WeightScaleRule | None  # the rule that gives its scales from the stored weight, if any
    scale_rounding: str | None  # the power-of-two rounding inferred from its MX scales


def _describe(
    quantizer: QuantizerRecord, rows: int, columns: int
) -> tuple[WeightSpec, Tensor, Tensor]:
    """The spec, and the written scale and zero-point as [rows or columns or 1, groups]."""
    element, size = quantizer.element(), quantizer.group_size
    assert element is not None
    along = quantizer.values.get("group_dim_t", 1)
    if along not in (0, 1, -1):
        raise quantizer.refusal(f"a weight has no dimension {along} for groups")
    dim: Literal[0, 1] = 1 if along else 0
    groups = Shard(columns if dim else rows).group_count(size)
    grouped = (rows, groups, 1) if dim else (groups, 1, columns)
    scale = quantizer.shaped("scale", *([grouped] if size else [(rows, 1), (), (1,)]))
    is_learned = quantizer.learned_offsets is not None
    if is_learned and quantizer.values["zero_point"].numel() > scale.numel():
        raise REFUSALS["learned-zero-points"].error(quantizer.layer)
    zero_point = quantizer.shaped("zero_point", tuple(scale.shape), (), (1,))
    shifted = bool(zero_point.any()) or element.min_value == 0
    if shifted and not isinstance(element, IntFormat):
        raise quantizer.refusal("a minifloat has no zero_point")
    spec = WeightSpec(
        element, "group" if size else "channel" if scale.ndim == 2 else "tensor", size, shifted, dim
    )
    scale, zero_point = (
        values.reshape(-1, groups) if dim else values[:, 0].T
        for values in torch.broadcast_tensors(scale, zero_point)
    )
    return spec, scale, zero_point


def _in_groups(weight: Tensor, spec: WeightSpec) -> Tensor:
    """Reshapes the weight so that the last dimension shares a scale. Zeros pad, as in Brevitas."""
    if spec.group_size is None:
        return weight.reshape(1 if spec.granularity == "tensor" else len(weight), 1, -1)
    rows = weight if spec.group_dim else weight.T
    size = min(spec.group_size, rows.shape[1] + 1)
    if short := -rows.shape[1] % size:
        rows = pad(rows, (0, short))
    return torch.unflatten(rows, 1, (-1, size))


def _rounding(quantizer: QuantizerRecord, context: ConvertContext) -> str:
    given, offsets = context.options.weight_rounding, quantizer.learned_offsets
    if given and (given in LEARNED) == (offsets is not None):
        context.use("weight_rounding")
        return given
    # Identity offsets start at 0, and have no further effect beyond 0.5. The other kinds are
    # logits, most of which start beyond 0.5.
    if offsets is not None and (offsets.abs() > 1).float().mean() > 0.25:
        raise quantizer.refusal(
            "the kind of its learned offsets is not recorded, and the default's are smaller",
            f"Pass --weight-rounding with one of {', '.join(LEARNED)}.",
        )
    default = "round" if offsets is None else LEARNED[0]
    what = "half to even" if offsets is None else "with identity offsets"
    context.note(quantizer.layer, f"Assumed weights round {what}; if not, pass --weight-rounding")
    return default


def _look_quantized(scale: Tensor) -> bool:
    """Whether many scales all have the four significant bits of e4m3, and not just one."""
    mantissa = scale.frexp().mantissa.abs()
    return len(mantissa.unique()) > 2 and is_whole(mantissa * 16)


def _as_evaluated(
    groups: Tensor,
    written: tuple[Tensor, Tensor],
    spec: WeightSpec,
    match: Match | None,
    rounding: Rounding,
    context: ConvertContext,
) -> tuple[Tensor, Tensor, list[str]]:
    """The scale and zero-point that Brevitas evaluated, and the keys of `_DOUBTS` that apply."""
    element, dtype, options = spec.element, context.dtypes.evaluated, context.options
    doubts = [] if match else ["unrelated"]
    if not context.dtypes.upcast:
        return written[0].to(dtype), written[1].to(dtype), doubts
    if match:
        scale = Recovered(match.scale)
        doubts += ["recomputed"] if match.recomputed else []
    else:
        scale = recover_scale(written[0], element, options.minimum, dtype)
        doubts += ["midmax"] if options.scale_rounding == "midmax" else []
        doubts += ["quantized"] if _look_quantized(written[0]) else []
    doubts += [] if scale.proven else ["rounded"]
    if not spec.zero_point:
        return scale.values, written[1], doubts
    if is_whole(written[1]):
        doubt = "whole"
        zero_point = recover_whole_zero_point(groups, written, scale.values, spec, rounding)
    else:
        doubt = "rounded"
        zero_point = recover_zero_point(written[1], written[0], scale.values, element)
    return scale.values, zero_point.values, doubts if zero_point.proven else [*doubts, doubt]


def _learned_codes(scaled: Tensor, offsets: Tensor, kind: str, element: Element) -> Tensor:
    step: Tensor | int = 1
    if not isinstance(element, IntFormat):
        exponent = (scaled.abs() + torch.finfo(scaled.dtype).tiny).log2().floor()
        step = (exponent - element.mantissa_bits).clamp_min(element.min_step_exponent).exp2()
    codes = step * _LEARNED[kind](scaled / step, offsets.to(scaled.dtype))
    return codes.clamp(element.min_value, element.max_value)


def _packed(
    weight: Tensor, tensors: dict[str, Tensor], spec: WeightSpec, rounding: str, of: QuantizerRecord
) -> Tensor:
    element, shard, blocks = spec.element, Shard(weight.shape[1]), []
    table = code_table(element, weight.dtype, weight.device)
    for rows in torch.arange(len(weight)).split(max(1, _BLOCK // shard.size)):
        at = rows if spec.group_dim else tensors["weight_group"][rows, 0]
        scaled = weight[rows] / expand_groups(
            tensors["weight_scale"][at], spec.columns_per_scale, shard
        )
        if spec.zero_point:
            scaled += expand_groups(tensors["weight_zero_point"][at], spec.columns_per_scale, shard)
        if rounding in LEARNED:
            offsets = of.offsets(tuple(weight.shape))[rows]
            codes = _learned_codes(scaled, offsets, rounding, element)
        else:
            codes = rounded(scaled, ROUNDINGS[rounding], element)
        # In 16 bits the largest code of a wide integer rounds up, and so it does when decoded.
        patterns = to_patterns(codes.float().clamp(element.min_value, element.max_value), element)
        if not torch.equal(table[patterns], codes):
            raise of.refusal(
                f"in {dtype_name(weight.dtype)}, its codes are not all values of {element}",
                f"Pass the --dtype that Brevitas ran in. Or: {EXPORT_DIRECTLY}",
            )
        blocks.append(pack(patterns, element.bits))
    return torch.cat(blocks)


def _stored(
    weight: Tensor,
    spec: WeightSpec,
    values: tuple[Tensor, Tensor],
    rounding: str,
    of: QuantizerRecord,
) -> dict[str, Tensor]:
    """`values` are the scale and the zero-point."""
    rows, names = len(weight), ["weight_scale", "weight_zero_point"][: 1 + spec.zero_point]
    pairs = zip(names, values, strict=False)
    tensors = {key: value.expand(rows, -1) if spec.group_dim else value.T for key, value in pairs}
    if spec.group_size and spec.group_dim == 0:
        tensors["weight_group"] = torch.arange(rows, dtype=torch.int32)[:, None] // spec.group_size
    return tensors | {"weight_packed": _packed(weight, tensors, spec, rounding, of)}


def convert_weight(
    quantizer: QuantizerRecord, weight: Tensor, context: ConvertContext
) -> ConvertedWeight:
    """`weight` is in the dtype that Brevitas evaluated in."""
    rows, columns = weight.shape
    spec, *parts = _describe(quantizer, rows, columns)
    written, groups = (parts[0], parts[1]), _in_groups(weight, spec)
    rounding = _rounding(quantizer, context)
    context.use("scaling_min_val")
    match = find_rule(groups, written[0], spec, context.options.minimum, context.dtypes)
    scale, zero_point, doubts = _as_evaluated(
        groups, written, spec, match, ROUNDINGS.get(rounding, "half_even"), context
    )
    for doubt in doubts:
        context.note(quantizer.layer, _DOUBTS[doubt].format(dtype=dtype_name(weight.dtype)))
    tensors = _stored(weight, spec, (scale, zero_point), rounding, quantizer)
    # GPTQ and similar algorithms store the weight already quantized. Its extremes are then clipped
    # and can match the wrong scale rounding, so infer none from such a weight.
    sample = packed_weight(spec, tensors, Shard(columns)).decode(slice(_SAMPLED_ROWS))
    on_grid = bool((sample == weight[:_SAMPLED_ROWS]).float().mean() > 0.5)
    shown = match.rule.rounding if match and spec.group_size and not on_grid else None
    may_be_midmax = not (match or isinstance(spec.element, IntFormat))
    if may_be_midmax and context.dtypes.upcast and (scale.frexp().mantissa == 0.5).all():
        context.ask(quantizer.layer, "scale_rounding", "weight scales did not round by midmax")
    return ConvertedWeight(spec, tensors, scale, match.rule if match else None, shown)


def quantize_like(
    like: ConvertedWeight, quantizer: QuantizerRecord, weight: Tensor, context: ConvertContext
) -> ConvertedWeight:
    """Quantizes a weight that the export has no record of, with the spec and rule of `like`."""
    if like.rule is None:
        raise REFUSALS["unrecorded-embedding"].error(quantizer.layer)
    spec, groups = like.spec, _in_groups(weight, like.spec)
    given = context.options.weight_rounding
    rounding = given if given and given in ROUNDINGS else "round"
    rule = like.rule
    if rule.rounding:
        usual = like.scale_rounding or ("floor" if spec.group_size else "ceil")
        context.ask("the embedding", "scale_rounding", f"the embedding's scales round by {usual}")
        rule = replace(rule, rounding=context.options.scale_rounding or usual)
        if rule.rounding == "midmax" and isinstance(spec.element, IntFormat):
            raise quantizer.refusal("integers have no midmax", "Pass another --scale-rounding.")
    scale = rule.scale(groups.amin(-1), groups.amax(-1), weight.dtype, weight.dtype)
    if (like.scale < 0).any():
        peaks = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))[..., 0]
        scale = torch.where(peaks > 0, -scale, scale)
    zero_point = -groups.amin(-1).clamp(max=0) / scale + spec.element.min_value
    if spec.zero_point and is_whole(quantizer.values["zero_point"]):
        zero_point = rounded(zero_point, ROUNDINGS[rounding], spec.element)
    tensors = _stored(weight, spec, (scale, zero_point), rounding, quantizer)
    return ConvertedWeight(spec, tensors, scale, rule, None)


def convert_bias(
    quantizer: QuantizerRecord, bias: Tensor, product: tuple[Tensor, Tensor] | None
) -> Tensor:
    """Quantizes a bias. `product` is input scale times weight scale: (exported, evaluated)."""
    values, shapes = quantizer.values, [tuple(bias.shape), (), (1,)]
    written = quantizer.shaped("scale", *shapes).flatten()
    zero_point = quantizer.shaped("zero_point", *shapes).to(bias.dtype)
    scale = product[1] if product and torch.equal(product[0], written) else written.to(bias.dtype)
    scaled = bias / scale + zero_point
    if "bit_width" in values:  # a bias has up to 32 bits, but `IntFormat` at most 16
        low, high = torch.tensor([values["min_clamp"], values["max_clamp"]]).to(bias.dtype)
        codes = scaled.round().clamp(low, high)
    else:
        codes = rounded(scaled, "half_even", quantizer.element())
    return (codes - zero_point) * scale
