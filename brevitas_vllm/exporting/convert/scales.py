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
    proven: bool = True  # if not, they are merely the nearest


def rounded(values: Tensor, rounding: Rounding, element: Element | None = None) -> Tensor:
    """To an element's codes, or to whole numbers. A weight quantizer guards by its own dtype."""
    guard = torch.finfo(values.dtype).tiny
    spec = ActivationSpec(element or IntFormat(16), "tensor", rounding=rounding, log2_guard=guard)
    return to_codes(values, spec)


def threshold_of(element: Element) -> float:
    """What Brevitas divides a statistic by, before any rounding to a power of two."""
    return -element.min_value or element.max_value


def exponent_rounding(name: str, element: Element, dtype: torch.dtype) -> tuple[Rounding, float]:
    """One of Brevitas' roundings of a scale's logarithm, and what it first takes off."""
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
    # At its floor, a scale is the floor over a power of two, and the floor was rounded first.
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
    """Only a fractional one can be proven, as rounding it to an integer loses the offset."""
    lowest = element.min_value
    offset = ((zero_point - lowest) * written_scale).to(scale.dtype)
    if torch.equal(offset.float() / written_scale + lowest, zero_point):
        return Recovered(offset / scale + lowest)
    return Recovered(zero_point.to(scale.dtype), proven=False)


def is_whole(values: Tensor) -> bool:
    return torch.equal(values, values.round())
