"""Asks a layer's quantization method to report what it computes, through `Traceable`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..vllm_utils.tracing import OnCall, Traceable
from .base import RankRecorder
from .lora import without_lora


def is_traceable(module: nn.Module) -> bool:
    method = getattr(module, "quant_method", None)
    return isinstance(method, Traceable) and without_lora(module) is module


def bytes_held(layer: nn.Module) -> int:
    """Counts whole storages, so that a view of something larger counts in full."""
    attributes = (value for module in layer.modules() for value in vars(module).values())
    tensors = [*layer.parameters(), *layer.buffers(), *filter(torch.is_tensor, attributes)]
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def trace(recorder: RankRecorder, layer: Any, on_call: OnCall) -> Mapping[str, str]:
    """Also notes the layer's kernels and size. Returns the kernels, by checkpoint name."""
    kernels: Mapping[str, str] = layer.quant_method.trace(layer, on_call)
    recorder.recording.kernels.update(kernels)
    recorder.recording.weight_bytes += bytes_held(layer)
    return kernels
