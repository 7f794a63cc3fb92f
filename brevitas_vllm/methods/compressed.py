"""compressed-tensors. Several other methods store the same tensors under other names."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, dequantize
from compressed_tensors.utils import match_targets
from torch import Tensor, nn

from .layer import (
    MethodLayer,
    Quantization,
    StoredTensors,
    is_fp8,
    is_nvfp4,
    owners,
    unsupported,
)

_SUFFIXES = (
    *("weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point"),
    *("weight_global_scale", "input_scale", "input_zero_point", "input_global_scale"),
)
_LINEAR, _EMBEDDING = nn.Linear(1, 1, device="meta"), nn.Embedding(1, 1, device="meta")


def decompress(state: Mapping[str, Tensor], scheme: Any, device: torch.device) -> Tensor:
    """The library computes in the scale's dtype, so it is given that in float32."""
    args, state = scheme.weights, {key: tensor.to(device) for key, tensor in state.items()}
    if state["weight_scale"].is_floating_point():
        state["weight_scale"] = state["weight_scale"].float()
    if is_nvfp4(args):  # The compressor would round these weights to bfloat16.
        rows, pairs = state["weight_packed"].shape
        codes = unpack_fp4_from_uint8(state["weight_packed"], rows, 2 * pairs, torch.float32)
        scales = state["weight_scale"], None, args, torch.float32, state["weight_global_scale"]
        return cast(Tensor, dequantize(codes, *scales))
    stored_as = scheme.format or infer_module_format(nn.Linear, scheme)
    compressor = BaseCompressor.get_value_from_registry(getattr(stored_as, "value", stored_as))
    return cast(Tensor, compressor.decompress(state, scheme)["weight"].float())


def decompress_converted(
    converter: Any, names: Iterable[str], tensors: StoredTensors, scheme: Any, device: torch.device
) -> Tensor:
    """For a layer's tensors in a format that the library has a converter for."""
    converted = converter.process({name: tensors.read(name) for name in names})
    return decompress({k.rpartition(".")[2]: v for k, v in converted.items()}, scheme, device)


def _shape(name: str, scheme: Any, tensors: StoredTensors) -> tuple[int, int]:
    """From the headers alone, where `weight_shape` would have to be read."""
    is_packed = f"{name}.weight_packed" in tensors.names()
    rows, columns = tensors.shape(f"{name}.weight" + "_packed" * is_packed)
    if (size := scheme.weights.group_size or 0) > 0:
        return rows, size * tensors.shape(f"{name}.weight_scale")[1]
    return rows, columns * 32 // scheme.weights.num_bits if is_packed else columns


def layer_of(
    name: str,
    scheme: Any,
    tensors: StoredTensors,
    rename: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
) -> MethodLayer:
    """`rename` turns the layer's tensors, by their suffixes, into those of compressed-tensors."""
    own = {key: f"{name}.{key}" for key in _SUFFIXES if f"{name}.{key}" in tensors.names()}
    weights, inputs = scheme.weights, scheme.input_activations

    def number(suffix: str) -> Tensor:
        return tensors.read(f"{name}.{suffix}").double().reshape(())

    def scale_of(side: str, args: Any) -> float | None:
        if args and is_nvfp4(args):
            return float(1 / number(f"{side}_global_scale"))
        is_static = args and args.strategy == "tensor" and not args.dynamic
        return float(number(f"{side}_scale")) if is_static else None

    def decode(device: torch.device) -> Tensor:
        state = {key: tensors.read(full) for key, full in own.items()}
        return decompress(rename(state), scheme, device)

    has_zero_point = inputs and not (inputs.symmetric or inputs.dynamic)
    has_blocks = is_fp8(weights) and weights.strategy == "block"
    return MethodLayer(
        name,
        _shape(name, scheme, tensors),
        list(own.values()),
        weights,
        decode,
        inputs,
        scale_of("weight", weights),
        scale_of("input", inputs),
        float(number("input_zero_point")) if has_zero_point else 0.0,
        (lambda: tensors.read(own["weight_scale"])) if has_blocks else None,
        # vLLM keeps the largest that is stored, and NVFP4's global scale is stored as a divisor.
        min if is_nvfp4(weights) else max,
    )


def _check(name: str, scheme: Any) -> None:
    if scheme.weights is None or scheme.output_activations:
        raise unsupported(name, "quantized attention or outputs")
    inputs = scheme.input_activations
    if inputs and not inputs.dynamic and inputs.strategy != "tensor":
        raise unsupported(name, f"static input scales per {inputs.strategy}")


def read(config: Mapping[str, Any], tensors: StoredTensors) -> Quantization:
    if config.get("transform_config"):
        raise unsupported("config.json", "a transform_config")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported("config.json", "weights in a sparse format")
    if ordered := owners(tensors, "weight_g_idx"):
        raise unsupported(ordered[0], "groups in the order of its activations")
    known = QuantizationConfig.model_fields.keys() & config.keys()
    parsed = QuantizationConfig.model_validate(
        {"config_groups": {}} | {k: config[k] for k in known}
    )
    for group, scheme in parsed.config_groups.items():
        _check(group, scheme)
    schemes = {x: scheme for scheme in parsed.config_groups.values() for x in scheme.targets}

    def scheme_of(name: str) -> Any:
        module = _EMBEDDING if "embed" in name.rpartition(".")[2] else _LINEAR
        if not (targets := match_targets(name, module, schemes)):
            raise unsupported(name, "scales, but no scheme in config.json")
        return schemes[targets[0]]

    layers = [layer_of(name, scheme_of(name), tensors) for name in owners(tensors, "weight_scale")]
    if (cache := parsed.kv_cache_scheme) and not (is_fp8(cache) and not cache.dynamic):
        raise unsupported("config.json", "a KV cache that is not static FP8")
    return Quantization(layers, cache is not None)
