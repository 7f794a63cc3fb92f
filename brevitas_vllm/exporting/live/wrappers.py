"""Reads the modules that Brevitas' algorithms wrap around a layer."""

from typing import Any

import torch
from brevitas.graph.equalize import RotatedModule
from brevitas.graph.hadamard import find_closest_hadamard_number, get_hadK
from brevitas.nn import ScaleBias
from brevitas_examples.common.svd_quant import LowRankCorrectionModule
from torch import Tensor, nn

from ...numerics.specs import Multiplier, Rotation, Transform
from .live_layer import LayerRefusedError, unknown_quantizer
from .quant_model import QuantModule, is_enabled, unwrap


def _padded(wrapper: Any, width: int) -> int:
    if isinstance(wrapper, RotatedModule) and wrapper.expand_input:
        return int(find_closest_hadamard_number(width, steps=wrapper.expansion_step))
    return width


def hadamard(size: int, padded_width: int | None = None) -> tuple[Rotation, Tensor]:
    try:
        matrix, order = get_hadK(size)
    except AssertionError:
        raise unknown_quantizer(f"Brevitas has no Hadamard matrix of size {size}") from None
    return Rotation(size, order, padded_width), torch.ones(1, 1) if matrix is None else matrix


def _rotation(wrapper: Any, width: int) -> tuple[Rotation, Tensor]:
    padded = _padded(wrapper, width)
    return hadamard(wrapper.hidden_dim or padded, padded if padded != width else None)


def _multiplier(wrapper: Any) -> tuple[Multiplier, Tensor]:
    if type(wrapper.scale) is not ScaleBias or wrapper.scale.bias is not None:
        raise unknown_quantizer(f"its input is scaled by a {type(wrapper.scale).__name__}")
    return Multiplier(), wrapper.scale.weight.flatten()


def _low_rank(quant_module: QuantModule) -> dict[str, Tensor]:
    branch = quant_module.correction
    if len(unwrap(quant_module.module)) != len(quant_module.transforms) + 1 + bool(branch):
        raise LayerRefusedError("outer-branch")
    if branch is None:
        return {}
    factors = (branch.l1, branch.l2) if type(branch) is LowRankCorrectionModule else ()
    if not factors or any(type(f) is not nn.Linear or f.bias is not None for f in factors):
        raise unknown_quantizer("its correction is not two plain float factors")
    if is_enabled(getattr(quant_module.core, "output_quant", None)):
        raise LayerRefusedError("output-and-branch")
    return {"low_rank_down": branch.l1.weight, "low_rank_up": branch.l2.weight}


def describe_wrappers(quant_module: QuantModule) -> tuple[tuple[Transform, ...], dict[str, Tensor]]:
    specs: list[Transform] = []
    tensors, width = _low_rank(quant_module), quant_module.in_features
    for index, wrapper in enumerate(quant_module.transforms):
        rotates = isinstance(wrapper, RotatedModule)
        spec, tensor = _rotation(wrapper, width) if rotates else _multiplier(wrapper)
        specs.append(spec)
        tensors[f"transform_{index}"] = tensor
        width = _padded(wrapper, width)
    like = quant_module.core.weight
    return tuple(specs), {key: tensor.detach().to(like) for key, tensor in tensors.items()}
