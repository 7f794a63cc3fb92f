"""Reads a live quantizer's modules into a spec. `layers.py` then proves that the spec is right."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from brevitas.core import function_wrapper as wrappers
from brevitas.core import restrict_val, stats
from brevitas.core.function_wrapper.shape import OverOutputFeaturesView, OverTensorView
from brevitas.core.function_wrapper.stochastic_round import StochasticRoundSte
from brevitas.core.quant.float import FloatQuant
from brevitas.core.quant.int import RescalingIntQuant
from brevitas.core.scaling.float_scaling import RoundMidMaxSte
from brevitas.core.scaling.runtime import RuntimeDynamicGroupStatsScaling
from brevitas.core.scaling.standalone import (
    ConstScaling,
    ParameterFromRuntimeStatsScaling,
    ParameterScaling,
)
from brevitas.function.ops import calculate_midmax_bias
from brevitas_examples.common.generative.quant_blocks import RuntimeDynamicStatsScaling

from ...numerics.specs import (
    ActivationSpec,
    Element,
    FloatFormat,
    IntFormat,
    Rounding,
    ScaleQuantizer,
    ScaleRule,
    Statistic,
    WeightSpec,
)
from ...numerics.tensors import Quantized
from .live_layer import (
    LayerRefusedError,
    QuantizerOutput,
    core_of,
    has_zero_point,
    unknown_quantizer,
)

T = TypeVar("T")

_ROUNDINGS: dict[type, Rounding] = {
    wrappers.RoundSte: "half_even",
    wrappers.FloorSte: "floor",
    wrappers.CeilSte: "ceil",
    wrappers.RoundToZeroSte: "toward_zero",
    wrappers.DPURoundSte: "dpu",
}
_STATISTICS: dict[type, Statistic] = {
    stats.AbsMax: "absmax",
    stats.SignedAbsMax: "signed_absmax",
    stats.AbsMinMax: "range",
}
_RESTRICTIONS: dict[type, str] = {
    restrict_val.FloatRestrictValue: "positive",
    restrict_val.SignedFloatRestrictValue: "signed",
    restrict_val.PowerOfTwoRestrictValue: "power_of_two",
    restrict_val.QuantRestrictValue: "quantized",
}
_SCALINGS: dict[type, str] = {
    ConstScaling: "static",
    ParameterScaling: "static",
    ParameterFromRuntimeStatsScaling: "static",
    RuntimeDynamicStatsScaling: "dynamic",
    RuntimeDynamicGroupStatsScaling: "group",
}
# Only grouped scalings have this second place for a restriction.
_AFTER_DIVISION = "restrict_clamp_scale_threshold"
_VIEWS: dict[type, Any] = {
    OverTensorView: "tensor",
    OverOutputFeaturesView: "token",
}


def _look_up(table: Mapping[type, T], module: object, what: str) -> T:
    """Matches the exact type, because a subclass may compute anything."""
    if type(module) not in table:
        raise unknown_quantizer(f"its {what} is a {type(module).__name__}")
    return table[type(module)]


def _finite(value: torch.Tensor, what: str) -> float:
    if not value.isfinite():
        raise LayerRefusedError("wide-minifloat", what=what)
    return float(value)


def _threshold(core: Any) -> Any:
    """What Brevitas divides a statistic by, before it restricts it."""
    if isinstance(core, FloatQuant):
        return core.float_scaling_impl(*_float_range(core))
    return core.int_scaling_impl(core.msb_clamp_bit_width_impl())


def _float_range(core: Any) -> tuple[torch.Tensor, ...]:
    mantissa = core.compute_max_mantissa(core.mantissa_bit_width_impl())
    return core.exponent_bit_width_impl(), mantissa, core.exponent_bias_impl()


def _to_int(core: Any) -> Any:
    return (core if isinstance(core, FloatQuant) else core.int_quant).float_to_int_impl


def _element(core: Any, *, gets_negatives: bool = True) -> Element:
    if not isinstance(core, FloatQuant):
        quant = core.int_quant
        return IntFormat(int(core.msb_clamp_bit_width_impl()), quant.signed, quant.narrow_range)
    if not ((core.signed or not gets_negatives) and core.float_clamp_impl.saturating):
        raise unknown_quantizer("its minifloat is unsigned or does not saturate")
    exponent_bits, _, bias = limits = _float_range(core)
    largest = core.float_clamp_impl(torch.tensor(torch.inf, device=bias.device), *limits)[0]
    mantissa_bits = int(core.mantissa_bit_width_impl())
    return FloatFormat(
        int(exponent_bits), mantissa_bits, int(bias), _finite(largest, "largest value")
    )


def _scale_core(scaling: Any, side: str) -> Any:
    """The quantizer that a `QuantRestrictValue` applies to a dynamic scale, if there is one."""
    places = scaling.restrict_clamp_scaling, getattr(scaling, _AFTER_DIVISION, None)
    restrictions = (place.restrict_value_impl for place in places if place is not None)
    cores = [
        x.float_to_int_impl for x in restrictions if type(x) is restrict_val.QuantRestrictValue
    ]
    if not cores:
        return None
    core, *others = cores
    if others:
        raise unknown_quantizer(f"its {side} scales are quantized twice")
    if not isinstance(core, RescalingIntQuant | FloatQuant):
        raise unknown_quantizer(f"its {side} scales' quantizer is a {type(core).__name__}")
    if has_zero_point(core):
        raise unknown_quantizer(f"its {side} scales are quantized with a zero-point")
    if _look_up(_SCALINGS, core.scaling_impl, f"{side} scales' scaling") != "static":
        raise LayerRefusedError("dynamic-global-scale", side=side, problem="depends on the input")
    if getattr(core.scaling_impl, "counter", None) == 0:
        raise LayerRefusedError("uncalibrated", side=f"global {side}")
    return core


def global_scale(proxy: Any, side: str, dtype: torch.dtype) -> torch.Tensor | None:
    """The static scale of a dynamic quantizer's scales, in `dtype` if that holds it exactly."""
    if (core := _scale_core(core_of(proxy).scaling_impl, side)) is None:
        return None
    threshold = _threshold(core)
    # A static scaling ignores its first argument.
    scale: torch.Tensor = core.scaling_impl(threshold, threshold).detach()
    if scale.numel() != 1:
        raise LayerRefusedError("dynamic-global-scale", side=side, problem="is not one number")
    return (scale.to(dtype) if scale.to(dtype) == scale else scale).reshape(())


def _with_scale_quantizer(rule: ScaleRule, scaling: Any, side: str, scale: float) -> ScaleRule:
    core, first = _scale_core(scaling, side), scaling.restrict_clamp_scaling.restrict_value_impl
    is_signed = rule.statistic == "signed_absmax"
    quantizer = ScaleQuantizer(
        _element(core, gets_negatives=is_signed),
        _look_up(_ROUNDINGS, _to_int(core), f"{side} scales' rounding"),
        core.eps if isinstance(core, FloatQuant) else None,
        before_division=type(first) is restrict_val.QuantRestrictValue,
    )
    # This minimum only keeps codes from being zero. Written as that, it is the same for every
    # global scale, so that layers share a scheme and experts can run in one call.
    only_avoids_zero = rule.minimum == rule.divisor * quantizer.smallest_code * scale
    if only_avoids_zero and not (is_signed or rule.power_of_two or quantizer.before_division):
        return replace(rule, minimum=None, quantizer=replace(quantizer, nonzero=True))
    return replace(rule, quantizer=quantizer)


def _scale_rule(core: Any, grouped: bool) -> ScaleRule:
    scaling = core.scaling_impl
    statistic = _look_up(
        _STATISTICS, scaling.scaling_stats_impl if grouped else scaling.stats_impl, "statistic"
    )
    restrict = scaling.restrict_clamp_scaling.restrict_value_impl
    restriction = _look_up(_RESTRICTIONS, restrict, "scale restriction")
    rounding: Rounding | None = None
    offset = 0.0
    if restriction == "power_of_two":
        to_int = restrict.float_to_int_impl
        rounding = _look_up({**_ROUNDINGS, RoundMidMaxSte: "ceil"}, to_int, "scale rounding")
        if isinstance(to_int, RoundMidMaxSte):
            bits = to_int.mantissa_bit_width_impl()
            offset = float(calculate_midmax_bias(bits, to_int.midmax_mantissa_bit_bias))
    elif restriction == "positive" and statistic == "signed_absmax":
        statistic = "absmax"
    divisor = scaling.restrict_clamp_threshold(scaling.restrict_threshold_pre(_threshold(core)))
    return ScaleRule(
        statistic,
        _finite(divisor, "scale's divisor"),
        minimum=getattr(scaling.restrict_clamp_scaling.clamp_ste, "min_val", None),
        power_of_two=rounding,
        log2_offset=offset,
        minimum_first=grouped and restriction in ("power_of_two", "quantized"),
    )


def describe_weight(proxy: Any, seen: QuantizerOutput) -> WeightSpec:
    per: Any = "group" if seen.group_size else "tensor" if seen.scale.numel() == 1 else "channel"
    group_dim: Any = proxy.group_dim % 2 if seen.group_size else 1
    core = core_of(proxy)
    # Any deterministic rounding is fine, because the checkpoint stores the codes that it gave.
    if isinstance(_to_int(core), StochasticRoundSte):
        raise unknown_quantizer("its weight rounding is a StochasticRoundSte")
    return WeightSpec(_element(core), per, seen.group_size, seen.zero_point is not None, group_dim)


def describe_activation(proxy: Any, side: str, sample: Quantized, group_dim: int) -> ActivationSpec:
    """`sample` is any output of the quantizer. Only its shapes and dtypes are used."""
    core = core_of(proxy)
    if sample.group_size and proxy.group_dim != group_dim:
        raise LayerRefusedError("group-dimension", side=side, dimension=proxy.group_dim)
    scaling = core.scaling_impl
    kind = _look_up(_SCALINGS, scaling, f"{side} scaling")
    if getattr(scaling, "counter", None) == 0:
        raise LayerRefusedError("uncalibrated", side=side)
    is_float = isinstance(core, FloatQuant)
    granularity: Any = "group" if kind == "group" else "tensor"
    if kind == "dynamic":
        granularity = _look_up(_VIEWS, scaling.scaling_stats_input_view_shape_impl, f"{side} view")
    zero_point: Any = None
    if has_zero_point(core):
        shift = getattr(core.zero_point_impl, "scale_shift_zero_point", None)
        zero_point = "integer" if getattr(shift, "quantize_zero_point", False) else "fractional"
    rule, is_wide = None, sample.scale.dtype != sample.codes.dtype
    if kind != "static":
        # This comes first, because the rule's divisor may go through the scales' quantizer too.
        scale = global_scale(proxy, side, sample.codes.dtype)
        rule = _scale_rule(core, kind == "group")
        if scale is not None:
            rule = _with_scale_quantizer(rule, scaling, side, float(scale))
            is_wide |= scale.dtype != sample.codes.dtype
    return ActivationSpec(
        _element(core),
        granularity,
        sample.group_size,
        dynamic=rule,
        zero_point=zero_point,
        rounding=_look_up(_ROUNDINGS, _to_int(core), f"{side} rounding"),
        float32_scale=is_wide,
        log2_guard=core.eps if is_float else None,
    )
