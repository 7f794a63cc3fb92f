"""Turns the entry of an input or output quantizer into its spec and any stored values."""

from itertools import product
from typing import Literal

import torch
from torch import Tensor

from ...checkpoint.dtypes import dtype_name
from ...numerics.specs import ActivationSpec, Element, FloatFormat, IntFormat, Rounding, ScaleRule
from ...refusals import REFUSALS
from .context import ConvertContext
from .records import POWER_OF_TWO, ROUNDINGS, SIGNED, QuantizerRecord
from .scales import (
    Recovered,
    exponent_rounding,
    is_whole,
    power_of_two,
    recover_scale,
    recover_zero_point,
    rounded,
)

# Brevitas builds activation quantizers in float32, whatever the model's dtype.
_LOG2_GUARD = torch.finfo(torch.float32).tiny
# These formats keep their last patterns for NaN and infinity.
_LARGEST = {"float_ocp_e4m3": 448.0, "float_ocp_e5m2": 57344.0}
_STANDARD = {
    *(f"float_{family}_{bits}" for family in ("ocp", "fnuz") for bits in ("e4m3", "e5m2")),
    *(f"float_ocp_{bits}" for bits in ("e2m1", "e2m3", "e3m2")),
}


def _per_row_formats() -> dict[str, FloatFormat]:
    formats = {}
    for family, exponent, mantissa in product(("ocp", "fnuz"), range(1, 9), range(1, 9)):
        name, bias = (
            f"float_{family}_e{exponent}m{mantissa}",
            2 ** (exponent - 1) - (family == "ocp"),
        )
        largest = (2 - 2.0**-mantissa) * 2.0 ** (2**exponent - 1 - bias)
        formats[name] = FloatFormat(exponent, mantissa, bias, _LARGEST.get(name, largest))
    return formats


_FORMATS = _per_row_formats()


def _per_row_element(quantizer: QuantizerRecord, context: ConvertContext) -> FloatFormat:
    """Infers a per-row minifloat's format from its largest value, the only thing recorded."""
    largest, given = quantizer.values["threshold"], context.options.input_format
    fitting = [name for name, element in _FORMATS.items() if element.max_value == largest]
    if given and given in fitting:
        context.use("input_format")
        return _FORMATS[given]
    likely = [name for name in fitting if name in _STANDARD] or fitting
    if not likely:
        raise REFUSALS["unrecorded-format"].error(quantizer.layer, largest=largest)
    if len(likely) > 1:
        raise quantizer.refusal(
            f"its format is not recorded, and {' and '.join(likely)} both reach {largest:g}",
            "Name the right one with --input-format.",
        )
    others = "; if not, pass --input-format" if len(fitting) > 1 else ""
    context.note(
        quantizer.layer, f"Assumed per-row inputs that reach {largest:g} are {likely[0]}{others}"
    )
    return _FORMATS[likely[0]]


def _scale_rounding(
    quantizer: QuantizerRecord, element: Element, shown: str | None, context: ConvertContext
) -> str:
    """How dynamic scales round to a power of two.

    Brevitas has one setting for weights and inputs, so the default is `shown`: the rounding that
    was inferred from the layer's MX weight scales.
    """
    name = context.options.scale_rounding or shown or "floor"
    why = "as the weights' do" if shown else "Brevitas' default"
    context.ask(quantizer.layer, "scale_rounding", f"dynamic scales round by {name}, {why}")
    if name == "midmax" and isinstance(element, IntFormat):
        raise quantizer.refusal("integers have no midmax", "Pass another --scale-rounding.")
    return name


def _rule(
    quantizer: QuantizerRecord, element: Element, shown: str | None, context: ConvertContext
) -> ScaleRule:
    values, options, grouped = quantizer.values, context.options, bool(quantizer.group_size)
    constants = torch.float32 if options.float32_scales else context.dtypes.evaluated
    context.use("float32_scales")
    context.ask(quantizer.layer, "scaling_min_val", "dynamic scales have the floor 1e-4")
    name, rounding, offset = "floor", None, 0.0
    if values["scaling_restriction"] == POWER_OF_TWO:
        name = _scale_rounding(quantizer, element, shown, context)
        rounding, offset = exponent_rounding(name, element, constants)
    divisor = torch.tensor(values["threshold"]).to(constants)
    if values["threshold_restriction"] == POWER_OF_TWO:
        # MX always rounds its threshold down. A per-row quantizer rounds it like its scale.
        divisor = power_of_two(divisor.log2(), "floor" if grouped else name, element)
    if not 0 < divisor < torch.inf:
        cause = f"its threshold is beyond {dtype_name(constants)}"
        raise quantizer.refusal(cause, "Pass the --dtype that Brevitas ran in.")
    signed, shifted = values["scaling_restriction"] == SIGNED, element.min_value == 0
    shifted &= not options.symmetric_unsigned
    return ScaleRule(
        "signed_absmax" if signed else "range" if shifted else "absmax",
        float(divisor),
        options.minimum,
        rounding,
        offset,
        minimum_first=grouped and rounding is not None,
    )


def _check_scales(quantizer: QuantizerRecord, element: Element, context: ConvertContext) -> None:
    """The export is the same whether or not the scales of groups were quantized."""
    context.use("unquantized_scales")
    if context.options.unquantized_scales:
        return
    if (element, quantizer.group_size) == (_FORMATS["float_ocp_e2m1"], 16):
        evidence = f"its {quantizer.key} has e2m1 in groups of 16, as NVFP4 has"
        raise REFUSALS["unrecorded-scale-quantizer"].error(quantizer.layer, evidence=evidence)
    context.note(
        quantizer.layer,
        "Assumed the scales of dynamic groups were not quantized; if they were, use "
        "`brevitas_vllm.export`",
    )


def _static(
    quantizer: QuantizerRecord, element: Element, context: ConvertContext
) -> tuple[Tensor, Tensor, bool]:
    """The scale and zero-point that Brevitas evaluated, and whether it kept them in float32."""
    layer, dtype, name = quantizer.layer, context.dtypes.evaluated, "float32_scales"
    scale, zero_point = (
        quantizer.shaped(key, (), (1,)).view(()) for key in ("scale", "zero_point")
    )
    context.use(name)
    if dtype == torch.float32:
        return scale, zero_point, False
    if context.options.float32_scales:
        return scale, zero_point, True
    if not context.dtypes.upcast:
        wide = any(value.to(dtype).float() != value for value in (scale, zero_point))
        return (scale, zero_point, True) if wide else (scale.to(dtype), zero_point.to(dtype), False)
    found = recover_scale(scale, element, context.options.minimum, dtype)
    shift = recover_zero_point(zero_point, scale, found.values, element)
    if not zero_point.any():
        shift = Recovered(zero_point.to(dtype))
    if not found.proven or not (shift.proven or is_whole(zero_point)):
        context.note(
            layer,
            f"Assumed static scales stayed in float32, as they come from no {dtype_name(dtype)} "
            "value; if the whole model was in float32, pass --dtype float32",
        )
        return scale, zero_point, True
    if found.values.float() != scale or shift.values.float() != zero_point:
        context.ask(layer, name, "static scales were cast with the model, as by Brevitas' command")
    if not shift.proven:
        context.note(
            layer,
            "Not exact: a static integer zero-point was rounded anew in float32, and may have been "
            f"one step away in {dtype_name(dtype)}; only `brevitas_vllm.export` can tell",
        )
    return found.values, shift.values, False


def convert_activation(
    quantizer: QuantizerRecord, shown: str | None, context: ConvertContext
) -> tuple[ActivationSpec, dict[str, Tensor]]:
    """`shown` is the scale rounding that was inferred from the layer's weight scales, if any."""
    layer, options, side = quantizer.layer, context.options, quantizer.key.removesuffix("_quant")
    element = quantizer.element() or _per_row_element(quantizer, context)
    context.ask(layer, "input_rounding", "activations round half to even")
    rounding: Rounding = ROUNDINGS[options.input_rounding or "round"]
    guard = None if isinstance(element, IntFormat) else _LOG2_GUARD
    kind: Literal["fractional", "integer"] | None = None
    if quantizer.is_dynamic:
        size = quantizer.group_size
        if (along := quantizer.values.get("group_dim_t", -1)) != -1:
            raise REFUSALS["group-dimension"].error(layer, side=side, dimension=along)
        if element.min_value == 0:
            context.ask(layer, "symmetric_unsigned", "unsigned dynamic groups are asymmetric")
            # The zero-point is never an integer: Brevitas fails on those for dynamic groups.
            kind = None if options.symmetric_unsigned else "fractional"
        rule = _rule(quantizer, element, shown, context)
        if size and not rule.power_of_two:
            _check_scales(quantizer, element, context)
        per: Literal["group", "token"] = "group" if size else "token"
        return ActivationSpec(element, per, size, rule, kind, rounding, log2_guard=guard), {}
    scale, zero_point, wide = _static(quantizer, element, context)
    tensors = {f"{side}_scale": scale}
    if zero_point.any() or element.min_value == 0:
        if guard:
            raise quantizer.refusal("a minifloat has no zero_point")
        written = quantizer.values["zero_point"]
        whole = torch.equal(written, rounded(written, "half_even", element))
        kind, tensors[f"{side}_zero_point"] = "integer" if whole else "fractional", zero_point
    return ActivationSpec(element, "tensor", None, None, kind, rounding, wide, guard), tensors
