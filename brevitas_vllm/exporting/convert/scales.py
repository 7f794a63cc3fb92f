"""Works back from the scales and zero-points in the files to those that Brevitas evaluated.

Brevitas keeps a statistic `v` and an offset `z` in the model's dtype, and computes the scale `v /
threshold` and the zero-point `z / scale` in every call. Its entry point upcasts the model before
it exports, so the files have these quotients in float32, where it had evaluated them in 16 bits.
Multiplying back gives `v` and `z`, and dividing again proves that they are the right ones.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...numerics.activations import to_codes
from ...numerics.specs import ActivationSpec, Element, IntFormat, Rounding
from .records import ROUNDINGS


@dataclass(frozen=True)
class Recovered:
    values: Tensor
    proven: bool = True  # if False, some are only the exported values, cast to the dtype


def rounded(values: Tensor, rounding: Rounding, element: Element | None = None) -> Tensor:
    """Rounds to the codes of `element`, or to integers without one.

    The guard added before the logarithm comes from the values' dtype, as in a weight quantizer.
    """
    guard = torch.finfo(values.dtype).tiny
    spec = ActivationSpec(element or IntFormat(16), "tensor", rounding=rounding, log2_guard=guard)
    return to_codes(values, spec)


def threshold_of(element: Element) -> float:
    """What Brevitas divides a statistic by, before any rounding to a power of two."""
    return -element.min_value or element.max_value


def exponent_rounding(name: str, element: Element, dtype: torch.dtype) -> tuple[Rounding, float]:
    """Maps Brevitas' name for a scale rounding to a rounding of log2 and an offset to subtract."""
    if name != "midmax":
        return ROUNDINGS[name], 0.0
    assert not isinstance(element, IntFormat), "only minifloats have midmax"
    mantissa_bits = torch.tensor(element.mantissa_bits, dtype=dtype)
    return "ceil", float((2 - 2 ** (-mantissa_bits - 1)).log2())


def power_of_two(log2: Tensor, name: str, element: Element) -> Tensor:
    rounding, offset = exponent_rounding(name, element, log2.dtype)
    return 2.0 ** rounded(log2 - offset, rounding)


def recover_scale(
    scale: Tensor, element: Element, minimum: float | None, dtype: torch.dtype
) -> Recovered:
    threshold = torch.tensor(threshold_of(element), dtype=torch.float32)
    statistic = (scale * threshold).to(dtype)
    # A scale clamped by `scaling_min_val` is that floor divided by a power of two. Brevitas rounded
    # the floor to the dtype before it divided.
    floor = torch.tensor(minimum or 1.0)
    mantissa = scale.abs().frexp().mantissa
    at_floor, is_power = mantissa == floor.frexp().mantissa, mantissa == 0.5
    values = torch.where(is_power, scale.to(dtype), statistic / threshold.to(dtype))
    values = torch.where(at_floor, (scale / floor * floor.to(dtype).float()).to(dtype), values)
    proven = at_floor | is_power | (statistic.float() / threshold == scale)
    return Recovered(torch.where(proven, values, scale.to(dtype)), bool(proven.all()))


def recover_zero_point(
    zero_point: Tensor, written_scale: Tensor, scale: Tensor, element: Element
) -> Recovered:
    """Only a fractional zero-point can be proven, as rounding to an integer loses the offset."""
    lowest = element.min_value
    offset = ((zero_point - lowest) * written_scale).to(scale.dtype)
    if torch.equal(offset.float() / written_scale + lowest, zero_point):
        return Recovered(offset / scale + lowest)
    return Recovered(zero_point.to(scale.dtype), proven=False)


def is_whole(values: Tensor) -> bool:
    return torch.equal(values, values.round())
