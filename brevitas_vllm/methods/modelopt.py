"""NVIDIA ModelOpt's FP8 and NVFP4, alone or mixed."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from compressed_tensors.entrypoints.convert import ModelOptNvfp4Converter
from compressed_tensors.quantization import preset_name_to_scheme

from .compressed import decompress_converted, layer_of
from .layer import MethodLayer, Quantization, StoredTensors, owners, unsupported

# By ModelOpt's `quant_algo`, compressed-tensors' name for the same scheme.
_SCHEMES = {"FP8": "FP8", "NVFP4": "NVFP4", "W4A16_NVFP4": "NVFP4A16"}
_NVFP4_TENSORS = "weight", "weight_scale", "weight_scale_2", "input_scale"


def _nvfp4_layer(name: str, scheme: Any, tensors: StoredTensors) -> MethodLayer:
    own = [x for key in _NVFP4_TENSORS if (x := f"{name}.{key}") in tensors.names()]
    rows, pairs = tensors.shape(f"{name}.weight")
    converter = ModelOptNvfp4Converter(targets=[name])
    decode = partial(decompress_converted, converter, own, tensors, scheme)
    inputs = scheme.input_activations
    return MethodLayer(
        *(name, (rows, 2 * pairs), own, scheme.weights, decode, inputs),
        weight_scale=float(tensors.read(f"{name}.weight_scale_2")),
        input_scale=float(tensors.read(f"{name}.input_scale")) if inputs else None,
    )


def _has_fp8_cache(config: Mapping[str, Any]) -> bool:
    cache = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if cache and cache not in ("FP8", {"dynamic": False, "num_bits": 8, "type": "float"}):
        raise unsupported("config.json", "a KV cache that is not static FP8")
    return bool(cache)


def read(config: Mapping[str, Any], tensors: StoredTensors) -> Quantization:
    config = config.get("quantization", config)  # as hf_quant_config.json has it
    by_layer = config.get("quantized_layers") or {}

    def layer(name: str) -> MethodLayer:
        # Mixed precision lists a block's experts under one name.
        own = by_layer.get(name) or by_layer.get(name.rsplit(".", 2)[0]) or config
        if (algorithm := str(own["quant_algo"]).upper()) not in _SCHEMES:
            raise unsupported(name, f"ModelOpt's {algorithm}")
        scheme = preset_name_to_scheme(_SCHEMES[algorithm], [])
        return (layer_of if algorithm == "FP8" else _nvfp4_layer)(name, scheme, tensors)

    return Quantization(list(map(layer, owners(tensors, "weight_scale"))), _has_fp8_cache(config))
