"""Presets, as arguments for Brevitas' `generate_quantizers`. Plain data, so `--help` is quick."""

from typing import Any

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


PRESETS: dict[str, dict[str, Any]] = {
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
# These also quantize attention. Its scales are static, so they need text to calibrate on.
CALIBRATED_PRESETS: dict[str, dict[str, Any]] = {
    "fp8-kv": PRESETS["fp8"]
    | {
        "attn_quant_config": "kv",
        "attn_scale_type": "static",
        "attn_quant_granularity": "per_tensor",
    }
}
