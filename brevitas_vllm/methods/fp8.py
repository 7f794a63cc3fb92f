"""vLLM's `fp8`: in blocks, as DeepSeek and Qwen publish it, or with one scale for each tensor."""

from collections.abc import Mapping
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from .layer import MethodLayer, Quantization, StoredTensors, owners, unsupported

_WEIGHT_SCALES = "weight_scale_inv", "weight_scale"


def _fp8(**settings: Any) -> Any:
    return QuantizationArgs(num_bits=8, type="float", **settings)


def _layer(name: str, config: Mapping[str, Any], tensors: StoredTensors) -> MethodLayer:
    block, is_static = config.get("weight_block_size"), config["activation_scheme"] == "static"
    scale = next(x for key in _WEIGHT_SCALES if (x := f"{name}.{key}") in tensors.names())
    rows, columns = shape = tensors.shape(f"{name}.weight")

    def decode(device: torch.device) -> Tensor:
        codes, scales = tensors.read(f"{name}.weight").to(device), tensors.read(scale).to(device)
        # transformers finds the blocks by dividing the shapes, so a short last block is padded.
        padding = (0, -columns % block[1], 0, -rows % block[0]) if block else ()
        # A scale may be stored as its biased exponent, which transformers knows by its dtype.
        scales = scales if scales.dtype == torch.uint8 else scales.float()
        state = {"weight": pad(codes.float(), padding), "weight_scale_inv": scales}
        weight: Tensor = Fp8Dequantize(None).convert(state)["weight"]  # type: ignore[arg-type,assignment]
        return weight[:rows, :columns].float()

    own = [f"{name}.weight", scale]
    if block:
        weights = _fp8(strategy="block", block_structure=list(block))
        inputs = _fp8(strategy="group", group_size=block[1], dynamic=True)
        return MethodLayer(
            name, shape, own, weights, decode, inputs, block_scales=lambda: tensors.read(scale)
        )
    inputs = _fp8(strategy="tensor", dynamic=not is_static)
    # Mistral has its own name for the input's scale.
    is_mistral = f"{name}.activation_scale" in tensors.names()
    input_scale = f"{name}.activation_scale" if is_mistral else f"{name}.input_scale"
    return MethodLayer(
        *(name, shape, own + [input_scale] * is_static, _fp8(strategy="tensor"), decode, inputs),
        weight_scale=float(tensors.read(scale)),
        input_scale=float(tensors.read(input_scale)) if is_static else None,
    )


def read(config: Mapping[str, Any], tensors: StoredTensors) -> Quantization:
    if other := {config.get("store_dtype"), config.get("expert_dtype")} - {None, "fp8"}:
        raise unsupported("config.json", f"experts in {other.pop()}")
    if config.get("weight_block_size") and config["activation_scheme"] == "static":
        raise unsupported("config.json", "static input scales beside blocks")
    return Quantization([_layer(x, config, tensors) for x in owners(tensors, *_WEIGHT_SCALES)])
