"""gpt-oss' MXFP4. Only the experts are quantized, and those of a block share their tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from .layer import MethodLayer, Quantization, StoredTensors


def _layer(name: str, tensors: StoredTensors) -> MethodLayer:
    own = f"{name}_blocks", f"{name}_scales"
    experts, outputs, groups, pairs = tensors.shape(own[0])

    def decode(device: torch.device) -> Tensor:
        stored = (tensors.read(each).to(device) for each in own)
        return convert_moe_packed_tensors(*stored, dtype=torch.float32)

    weights = preset_name_to_scheme("MXFP4A16", []).weights
    return MethodLayer(name, (experts, 2 * groups * pairs, outputs), own, weights, decode)


def read(config: Mapping[str, Any], tensors: StoredTensors) -> Quantization:
    names = (name.removesuffix("_blocks") for name in tensors.names() if name.endswith("_blocks"))
    return Quantization([_layer(name, tensors) for name in names])
