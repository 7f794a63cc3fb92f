"""Checks what brevitas_config.json says about one module, and reads it into records."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import RefusedError
from ...numerics.specs import LARGEST_WIDTH, Element, FloatFormat, IntFormat, Rounding
from ...refusals import REFUSALS
from .context import DAMAGED

ROUNDINGS: dict[str, Rounding] = {
    "round": "half_even",
    "floor": "floor",
    "ceil": "ceil",
    "round_to_zero": "toward_zero",
    "dpu": "dpu",
}
POWER_OF_TWO, SIGNED = "POWER_OF_TWO", "SIGNED_FP"

_LIMITS = {"min_clamp", "max_clamp"}
_INT = {*_LIMITS, "bit_width"}
_FLOAT_WIDTHS = "exponent_bit_width", "mantissa_bit_width", "exponent_bias"
_FLOAT = {*_LIMITS, *_FLOAT_WIDTHS, "fp_internal_scale_min"}
_STORED, _DYNAMIC = {"scale", "zero_point"}, {"threshold"}
_GROUPS = {"group_dim_t", "group_size_t"}
_RESTRICTIONS = {"scaling_restriction", "threshold_restriction"}
_LEARNED = "float_to_int_impl.value"
# A `QuantRestrictValue` shows in the export only through the parameters of its quantizer.
_SCALE_QUANTIZER = ".restrict_value_impl.float_to_int_impl."
_COMMON = {"class_type", "float_to_int_impl_type", *_RESTRICTIONS}
_WHOLE = {"bit_width", *_FLOAT_WIDTHS, *_GROUPS}

# The keys that each of Brevitas' handlers writes. The typos in the names are Brevitas' own.
_STATIC = {"IntInferenceHandler": _INT | _STORED, "FloatInferencetHandler": _FLOAT | _STORED}
_ACTIVATIONS = _STATIC | {
    "vLLMGroupwiseIntInferenceHandler": _INT | _DYNAMIC | _GROUPS,
    "vLLMGroupwiseFloatInferenceHandler": _FLOAT | _DYNAMIC | _GROUPS,
    "vLLMDynamicPerRowFloatInferenceHandler": _DYNAMIC,
}
_WEIGHTS = {
    "IntWeightInferencetHandler": _INT | _STORED,
    "FloatWeightInferencetHandler": _FLOAT | _STORED,
    "vLLMGroupwiseIntWeightInferenceHandler": _INT | _STORED | _GROUPS,
    "vLLMGroupwiseFloatWeightInferenceHandler": _FLOAT | _STORED | _GROUPS,
}
_HANDLERS = {
    "weight_quant": _WEIGHTS,
    "bias_quant": _STATIC,
    "input_quant": _ACTIVATIONS,
    "output_quant": _ACTIVATIONS,
}
_UNKNOWN = (
    "Brevitas 0.13 writes no such thing. If a later one did, upgrade brevitas-vllm or use "
    "`brevitas_vllm.export`."
)
_REFUSED = {
    "act_quant": REFUSALS["unrecorded-attention"],
    "rotation_config": REFUSALS["unrecorded-rotation"],
}


@dataclass(frozen=True)
class QuantizerRecord:
    """One quantizer's entry, which has the keys of its handler, each with a value of its type."""

    layer: str
    key: str  # such as "weight_quant"
    values: dict[str, Any]

    def refusal(self, cause: str, way_out: str = DAMAGED) -> RefusedError:
        return RefusedError(f"brevitas_config.json: {self.layer}.{self.key}: {cause}. {way_out}")

    @property
    def is_dynamic(self) -> bool:
        return "threshold" in self.values

    @property
    def group_size(self) -> int | None:
        return self.values.get("group_size_t")

    @property
    def learned_offsets(self) -> Tensor | None:
        return self.values.get(_LEARNED)

    def element(self) -> Element | None:
        """None for per-row minifloats, whose format the export drops."""
        values = self.values
        if "max_clamp" not in values:
            return None
        low, high = values["min_clamp"], values["max_clamp"]
        element: Element
        try:
            if "bit_width" in values:
                element = IntFormat(values["bit_width"], signed=low < 0)
                narrow = low > element.min_value or high < element.max_value
                element = IntFormat(element.bits, element.signed, narrow)
            else:
                exponent, mantissa, bias = (values[key] for key in _FLOAT_WIDTHS)
                element = FloatFormat(exponent, mantissa, bias, high)
        except ValueError as error:
            raise self.refusal(str(error), "Quantize to another format.") from None
        # A 16-bit model rounds the limits of wide integer formats, so they need only be close.
        limits = (low, element.min_value), (high, element.max_value)
        if not all(math.isclose(*pair, rel_tol=2**-8) for pair in limits):
            raise self.refusal(f"its range, {low:g} to {high:g}, is not that of {element}")
        return element

    def shaped(self, key: str, *shapes: tuple[int, ...]) -> Tensor:
        tensor: Tensor = self.values[key]
        if tensor.shape not in shapes:
            raise self.refusal(
                f"{key} has shape {list(tensor.shape)}, but the layer needs {list(shapes[0])}"
            )
        return tensor

    def offsets(self, shape: tuple[int, ...]) -> Tensor:
        return self.shaped(_LEARNED, shape)


def _checked(key: str, value: Any, dynamic: bool) -> Any:
    """The value in its own type, or a ValueError that says what it is not."""
    if key in _COMMON:
        allowed: dict[str, Any] = {"class_type": [value], "float_to_int_impl_type": ["round"]}
        if value not in allowed.get(key, ["FP", SIGNED, POWER_OF_TWO] if dynamic else [None]):
            raise ValueError(f"has the unknown value {value!r}")
        return value
    is_number, is_array = type(value) in (int, float), key in (*_STORED, _LEARNED)
    if not (is_number or (is_array and isinstance(value, Tensor))):
        raise ValueError("is not a number")
    tensor = torch.as_tensor(value, dtype=torch.float32)
    if not tensor.isfinite().all():
        raise ValueError("is not finite")
    if key == "scale" and not tensor.all():
        raise ValueError("has a zero")
    if key in ("threshold", "group_size_t") and value <= 0:
        raise ValueError("is not positive")
    if key in _WHOLE and (value != int(value) or abs(value) > LARGEST_WIDTH):
        raise ValueError(f"is not a whole number of at most {LARGEST_WIDTH}")
    return tensor if is_array else int(value) if key in _WHOLE else float(value)


def _quantizer(layer: str, key: str, entry: Any) -> QuantizerRecord:
    quantizer = QuantizerRecord(layer, key, {})
    if key in _REFUSED:
        raise _REFUSED[key].error(layer)
    if key not in _HANDLERS or not isinstance(entry, dict):
        raise quantizer.refusal("this is no known quantizer", _UNKNOWN)
    handler = str(entry.get("class_type"))
    if handler not in _HANDLERS[key]:
        raise quantizer.refusal(f"its class_type is {handler}", _UNKNOWN)
    needed = _HANDLERS[key][handler] | _COMMON
    if key != "weight_quant" and any(_SCALE_QUANTIZER in name for name in entry):
        evidence = f"its {key} has a calibrated quantizer of scales"
        raise REFUSALS["unrecorded-scale-quantizer"].error(layer, evidence=evidence)
    if unknown := entry.keys() - needed - ({_LEARNED} if key == "weight_quant" else set()):
        raise quantizer.refusal(f"it has the unknown key {min(unknown)}", _UNKNOWN)
    if missing := needed - entry.keys():
        raise quantizer.refusal(f"{min(missing)} is missing")
    for name, value in entry.items():
        try:
            quantizer.values[name] = _checked(name, value, "threshold" in needed)
        except ValueError as error:
            raise quantizer.refusal(f"{name} {error}") from None
    return quantizer


def read_quantizers(layer: str, entry: Any) -> dict[str, QuantizerRecord]:
    """The keys say what each one quantizes: weight, bias, input or output."""
    if not isinstance(entry, dict):
        raise RefusedError(f"brevitas_config.json: {layer} holds no quantizers. {DAMAGED}")
    return {key.removesuffix("_quant"): _quantizer(layer, key, v) for key, v in entry.items()}
