"""Follows the departures that change a quantized layer. The scales alone tell which can apply."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..models.names import expert_of, fused_with
from .layer import FP8_MAX, Args, MethodLayer, is_fp8, is_mx, is_nvfp4

_FP8 = torch.float8_e4m3fn
# The RMS error of rounding to a format, as a share of the values. That of int8 depends on them.
_FP4_ERROR, _FP8_ERROR, _INT8_ERROR = 0.106, 0.0265, 0.01


@dataclass(frozen=True)
class Neighbours:
    """The layers that vLLM processes together with one layer, which is among them."""

    fused: Sequence[MethodLayer]
    experts_input_scale: float | None  # the largest among the experts' layers with this input


@dataclass(frozen=True)
class Change:
    layer: MethodLayer
    error: float  # the relative error of its output that is to be expected


def neighbours_of(layers: Iterable[MethodLayer]) -> dict[str, Neighbours]:
    def of_all_experts(key: str) -> str:
        return key.replace(f".experts.{expert_of(key)}.", ".experts.")

    fused, largest = defaultdict(list), dict[str, float]()
    for layer in layers:
        fused[key := fused_with(layer.name)].append(layer)
        if layer.input_scale is not None and expert_of(key) is not None:
            shared = of_all_experts(key)
            largest[shared] = max(layer.input_scale, largest.get(shared, 0.0))
    return {
        layer.name: Neighbours(own, largest.get(of_all_experts(key)))
        for key, own in fused.items()
        for layer in own
    }


def _rounding_error(args: Args) -> float:
    return _FP4_ERROR if args.num_bits == 4 else _FP8_ERROR if is_fp8(args) else _INT8_ERROR


def _to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    """vLLM multiplies by the reciprocal, and that decides a tie."""
    return (values * scale.reciprocal()).clamp(-FP8_MAX, FP8_MAX).to(_FP8).float() * scale


def _fp8_requantized(layer: MethodLayer, neighbours: Neighbours) -> Change | None:
    scales = [each.weight_scale or 0.0 for each in neighbours.fused]
    if not (is_fp8(layer.weights) and layer.weight_scale and layer.weight_scale < max(scales)):
        return None
    own, largest = torch.tensor(layer.weight_scale), torch.tensor(max(scales))

    def requantized(codes: Tensor) -> Tensor:
        # vLLM dequantizes in float16, and each device rounds this product in its own way.
        return _to_fp8((codes.half() * own.to(codes.device)).float(), largest.to(codes.device))

    def dequantize(device: torch.device) -> Tensor:
        return requantized((layer.dequantize(device) / own).to(_FP8))

    codes = torch.arange(64.0, 128.0, 8)  # one of each mantissa
    error = (requantized(codes) / (codes * own) - 1).square().mean().sqrt()
    return Change(replace(layer, dequantize=dequantize), float(error))


def _ue8m0_requantized(layer: MethodLayer, _: Neighbours) -> Change | None:
    if layer.block_scales is None:
        return None
    scales, (height, width) = layer.block_scales(), layer.weights.block_structure
    if scales.itemsize == 1 or (scales.float().frexp().mantissa == 0.5).all():
        return None

    def dequantize(device: torch.device) -> Tensor:
        rows, columns = layer.shape
        padded = pad(layer.dequantize(device), (0, -columns % width, 0, -rows % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        largest = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-4)
        scale = (largest / FP8_MAX).log2().ceil().exp2()
        return _to_fp8(blocks, scale).view(padded.shape)[:rows, :columns]

    return Change(replace(layer, dequantize=dequantize), _rounding_error(layer.weights))


def _nvfp4_shared_scale(layer: MethodLayer, neighbours: Neighbours) -> Change | None:
    if not (is_nvfp4(layer.weights) and layer.weight_scale):
        return None
    is_expert = expert_of(layer.name) is not None
    # The gate is the first part of an expert's fused layer.
    gates = [x for x in neighbours.fused if is_expert and x.name == fused_with(x.name)]
    scales = (each.weight_scale for each in gates or neighbours.fused if each.weight_scale)
    if (gain := layer.kept_scale(scales) / layer.weight_scale) == 1:
        return None
    changed = replace(layer, dequantize=lambda device: layer.dequantize(device) * gain)
    return Change(changed, abs(gain - 1))


def _shared_input_scale(layer: MethodLayer, neighbours: Neighbours) -> Change | None:
    if not (layer.inputs and layer.input_scale):
        return None
    scales = (each.input_scale for each in neighbours.fused if each.input_scale)
    if (shared := neighbours.experts_input_scale or layer.kept_scale(scales)) == layer.input_scale:
        return None
    # The two sets of codes are about equally good, and differ by both their errors.
    return Change(replace(layer, input_scale=shared), math.sqrt(2) * _rounding_error(layer.inputs))


def _float_activations(layer: MethodLayer, _: Neighbours) -> Change | None:
    if not layer.inputs or layer.inputs.type != "float":
        return None
    return Change(replace(layer, inputs=None), _rounding_error(layer.inputs))


def _mxfp4_activations(layer: MethodLayer, _: Neighbours) -> Change | None:
    is_mxfp4 = is_mx(layer.weights) and layer.weights.num_bits == 4
    if layer.inputs or not is_mxfp4 or "experts" in layer.name.split("."):
        return None
    inputs = layer.weights.model_copy(update={"dynamic": True})
    return Change(replace(layer, inputs=inputs), _rounding_error(inputs))


CHANGES: Mapping[str, Callable[[MethodLayer, Neighbours], Change | None]] = {
    "fp8-requantized": _fp8_requantized,
    "ue8m0-requantized": _ue8m0_requantized,
    "nvfp4-shared-scale": _nvfp4_shared_scale,
    "shared-input-scale": _shared_input_scale,
    "float-activations": _float_activations,
    "mxfp4-activations": _mxfp4_activations,
}


def open_to(layer: MethodLayer, neighbours: Neighbours) -> dict[str, float]:
    """The departures that would change this layer, each with its expected error."""
    changes = ((name, change(layer, neighbours)) for name, change in CHANGES.items())
    return {name: change.error for name, change in changes if change}


def followed(layer: MethodLayer, neighbours: Neighbours, names: Collection[str]) -> MethodLayer:
    for name in (name for name in CHANGES if name in names):
        layer = change.layer if (change := CHANGES[name](layer, neighbours)) else layer
    return layer
