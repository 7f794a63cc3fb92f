"""The presets: their formats and methods. Plain data, so `--help` is quick."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import RefusedError
from ..numerics.specs import Element, FloatFormat, IntFormat

DEFAULT_TOKENS = 1 << 16
E2M1, E4M3 = FloatFormat(2, 1, 1, 6.0), FloatFormat(4, 3, 7, 448.0)

DEFAULTS: dict[str, Any] = {
    "weight_bit_width": 8,
    "weight_param_method": "stats",
    "weight_scale_precision": "float_scale",
    "weight_quant_type": "sym",
    "weight_quant_granularity": "per_channel",
    "weight_group_size": 32,
    "quantize_weight_zero_point": False,
    "input_quant_format": "int",
    "input_scale_precision": "float_scale",
    "input_scale_type": "dynamic",
    "input_param_method": "stats",
    "input_quant_type": "sym",
    "input_quant_granularity": "per_row",
    "input_group_size": 32,
}


def both(**settings: Any) -> dict[str, Any]:
    """The same settings for weights and inputs."""
    return {f"{side}_{key}": v for key, v in settings.items() for side in ("weight", "input")}


def mx(element: str, bits: int) -> dict[str, Any]:
    return both(
        quant_format=element,
        bit_width=bits,
        scale_precision="po2_scale",
        quant_granularity="per_group",
    )


# Arguments for Brevitas' `generate_quantizers`, with which it rounds to each of these formats.
FORMATS: dict[str, dict[str, Any]] = {
    "w4a16": {
        "weight_bit_width": 4,
        "weight_quant_type": "asym",
        "weight_quant_granularity": "per_group",
        "weight_group_size": 128,
        "quantize_weight_zero_point": True,
    },
    "w8a16": {},
    "w8a8": {"input_bit_width": 8},
    "fp8": both(quant_format="float_ocp_e4m3", bit_width=8),
    "mxfp4": mx("float_ocp_e2m1", 4),
    "mxfp8": mx("float_ocp_e4m3", 8),
}
_STATIC_KV = {
    "attn_quant_config": "kv",
    "attn_scale_type": "static",
    "attn_quant_granularity": "per_tensor",
}


@dataclass(frozen=True)
class WeightFormat:
    """Unsigned integers have whole zero-points. Without a group size, a scale is per channel."""

    element: Element
    group_size: int | None = None
    scales: Literal["positive", "signed", "power_of_two", "e4m3"] = "positive"

    @property
    def has_zero_point(self) -> bool:
        return self.element.min_value == 0


@dataclass(frozen=True)
class Preset:
    weight: WeightFormat
    # The arguments for `generate_quantizers` that give the input quantizer, and that of attention.
    inputs: Mapping[str, Any] | Literal["nvfp4"] | None = None
    attention: Mapping[str, Any] | None = None
    rotation: int | None = None  # the size of the blocks
    equalizes: bool = False  # with text
    needs_text_for: str | None = None


_INT8, _NVFP4 = WeightFormat(IntFormat(8)), WeightFormat(E2M1, 16, "e4m3")
# Brevitas would round these scales down, which clips a group's largest values.
_MIDMAX = {"scale_rounding_func_type": "midmax"}
PRESETS = {
    "w4a16": Preset(WeightFormat(IntFormat(4, signed=False), 128)),
    "w8a16": Preset(_INT8),
    "w8a8": Preset(_INT8, FORMATS["w8a8"], equalizes=True),
    "fp8": Preset(WeightFormat(E4M3), FORMATS["fp8"]),
    "fp8-kv": Preset(
        WeightFormat(E4M3),
        FORMATS["fp8"],
        FORMATS["fp8"] | _STATIC_KV,
        needs_text_for="the KV cache's scales",
    ),
    "mxfp4": Preset(
        WeightFormat(E2M1, 32, "power_of_two"),
        FORMATS["mxfp4"] | _MIDMAX,
        rotation=32,
        equalizes=True,
    ),
    "mxfp8": Preset(WeightFormat(E4M3, 32, "power_of_two"), FORMATS["mxfp8"] | _MIDMAX),
    "nvfp4": Preset(_NVFP4, "nvfp4", equalizes=True, needs_text_for="the inputs' global scales"),
    "nvfp4a16": Preset(_NVFP4),
}
# From the table in docs/presets.md.
_DIVERGENCE_WITH_TEXT = {"w4a16": "36%", "w8a8": "40%", "nvfp4a16": "40%", "mxfp4": "74%"}
_WITH_BUDGET = "w4a16", "w8a16"


def check_options(scheme: str, has_text: bool, bits: float | None) -> None:
    if scheme not in PRESETS:
        raise RefusedError(f"There is no preset {scheme!r}, only {', '.join(PRESETS)}.")
    if (purpose := PRESETS[scheme].needs_text_for) and not has_text:
        raise RefusedError(f"{scheme} needs text for {purpose}. Give some with --calibration.")
    if bits is not None and scheme not in _WITH_BUDGET:
        raise RefusedError(
            f"--bits chooses among integer weights with float inputs, which {scheme} does not "
            f"have. Use it with {' or '.join(_WITH_BUDGET)}."
        )
    if bits is not None and not 2 < bits <= 9:
        raise RefusedError(f"--bits must be above 2 and at most 9, and not {bits:g}.")


def advice(scheme: str) -> str:
    """What to say to a user who gave no text."""
    gain = _DIVERGENCE_WITH_TEXT.get(scheme)
    return (
        "Without --calibration, each weight is only rounded. With some text, the layers correct "
        f"their errors{f', which leaves SmolLM2-135M {gain} of the KL divergence' if gain else ''}."
    )
