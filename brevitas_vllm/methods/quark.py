"""AMD Quark's FP8, per-channel int8 and MXFP4.

Quark's own package cannot be installed beside ours, and compiles C++ when it is imported. So
compressed-tensors decodes these tensors, and a test compares that with outputs of Quark's layers.
"""

from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from torch import Tensor

from .compressed import layer_of
from .layer import MethodLayer, Quantization, StoredTensors, is_mx, owners, unsupported

_MXFP4 = {"num_bits": 4, "type": "float", "group_size": 32, "scale_dtype": torch.uint8}
# By Quark's `dtype` and `qscheme`.
_FORMATS: dict[tuple[str, str], dict[str, Any]] = {
    ("fp8_e4m3", "per_tensor"): {"type": "float", "strategy": "tensor"},
    ("fp8_e4m3", "per_channel"): {"type": "float", "strategy": "channel"},
    ("int8", "per_channel"): {"strategy": "channel"},
    ("fp4", "per_group"): _MXFP4,
}


def _args(name: str, spec: Any) -> Any:
    if spec is None:
        return None
    if not isinstance(spec, Mapping):
        raise unsupported(name, "Quark's quantization in several stages")
    settings = _FORMATS.get((spec["dtype"], spec["qscheme"]))
    is_other_fp4 = settings is _MXFP4 and (spec["group_size"], spec["scale_format"]) != (32, "e8m0")
    if settings is None or is_other_fp4 or spec.get("symmetric") is False:
        kind = "asymmetric " * (spec.get("symmetric") is False) + spec["dtype"]
        raise unsupported(name, f"Quark's {kind} {spec['qscheme']}")
    if spec["is_dynamic"] and spec["qscheme"] == "per_channel":
        settings = settings | {"strategy": "token"}
    return QuantizationArgs(**settings, dynamic=spec["is_dynamic"])


def _layer(name: str, config: Mapping[str, Any], tensors: StoredTensors) -> MethodLayer:
    patterns = (config.get("layer_quant_config") or {}).items()
    own = next((x for pattern, x in patterns if fnmatch(name, pattern)), None)
    own = own or config["global_quant_config"]
    weights, inputs = _args(name, own["weight"]), _args(name, own.get("input_tensors"))
    stored_as = "mxfp4-pack-quantized" if is_mx(weights) else "naive-quantized"
    scheme = QuantizationScheme(
        targets=[], weights=weights, input_activations=inputs, format=stored_as
    )

    def rename(state: dict[str, Tensor]) -> dict[str, Tensor]:
        if is_mx(weights):
            return {"weight_packed": state["weight"], "weight_scale": state["weight_scale"]}
        return {"weight": state["weight"], "weight_scale": state["weight_scale"].reshape(-1, 1)}

    return layer_of(name, scheme, tensors, rename)


def read(config: Mapping[str, Any], tensors: StoredTensors) -> Quantization:
    if (stored_as := config["export"]["weight_format"]) != "real_quantized":
        raise unsupported("config.json", f"Quark's weight_format {stored_as}")
    if config.get("layer_type_quant_config"):
        raise unsupported("config.json", "Quark's layer_type_quant_config")
    algorithms = (each for each in config.get("algo_config") or () if isinstance(each, Mapping))
    if any(each.get("online_r1_rotation") or each.get("r4") for each in algorithms):
        raise unsupported("config.json", "Quark's online rotations")
    return Quantization([_layer(x, config, tensors) for x in owners(tensors, "weight_scale")])
