"""Codes in the form that matrix units multiply: int8 or e4m3, with float32 scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.specs import ActivationSpec, Element, FloatFormat, IntFormat
from ..numerics.tensors import PackedWeight, Quantized

E4M3 = FloatFormat(4, 3, 7, 448.0)


def byte_dtype(element: Element) -> torch.dtype | None:
    """The one-byte dtype in which matrix units multiply these codes, if there is one."""
    if isinstance(element, IntFormat):
        return torch.int8 if element.bits <= 8 else None
    return torch.float8_e4m3fn if element == E4M3 else None


def offset_of(element: Element) -> int:
    """What is taken off each code so that it fits an int8."""
    return 128 if isinstance(element, IntFormat) and element.max_value > 127 else 0


def multiplies_bytes(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
    """Whether both sides are one-byte codes without groups, so that scales can apply last."""
    spec = weight.spec
    if input_spec is None or spec.group_size or input_spec.group_size or spec.element.bits != 8:
        return False
    if not (byte_dtype(spec.element) == byte_dtype(input_spec.element) is not None):
        return False
    if spec.element.kind != "int":
        # A GPU may sum FP8 products with less precision than a float32 model needs.
        return weight.scale.itemsize == 2 and not spec.zero_point
    # An unsigned code's offset comes off together with its zero-point, so it must have one.
    if any(offset_of(each.element) and not each.zero_point for each in (spec, input_spec)):
        return False
    # No int32 sum of this many products can overflow.
    return weight.shard.size < 1 << (15 if spec.zero_point or input_spec.zero_point else 17)


def to_bytes(codes: Tensor, element: Element) -> Tensor:
    """No integer stands for NaN, so its byte is zero.

    Adding zero clears the sign of negative zero, whose bits gfx942 would read as NaN.
    """
    shifted = codes + (0.0 - offset_of(element))
    return (shifted.nan_to_num() if element.kind == "int" else shifted).to(byte_dtype(element))


def byte_weight(weight: PackedWeight) -> Tensor:
    """A view of the packed weight, unless its codes have an offset."""
    offset, dtype = offset_of(weight.spec.element), byte_dtype(weight.spec.element)
    assert dtype is not None
    return (weight.packed ^ offset if offset else weight.packed).contiguous().view(dtype)


def split_zero_point(zero_point: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """The nearest code as an int32, without the offset, and the rest as a float32."""
    nearest = zero_point.float().nan_to_num().round().clamp(element.min_value, element.max_value)
    return nearest.int() - offset_of(element), zero_point - nearest


@dataclass(frozen=True, kw_only=True)
class ByteCodes(Quantized):
    """Its `codes` are one byte each, and `offset` has been taken off them.

    The other tensors are [tokens, 1]. A kernel subtracts the code that is nearest to the zero-point
    in integers, and the rest of the zero-point in floats, so that the two cannot cancel.
    """

    offset: int
    token_scale: Tensor
    nearest: Tensor | None
    rest: Tensor | None

    def widened(self) -> Quantized:
        codes = self.codes.to(self.scale.dtype) + self.offset
        return Quantized(codes, self.scale, self.zero_point, self.group_size, self.shard)


def byte_codes(x: Quantized, element: Element) -> ByteCodes:
    """`x` itself, if a fused quantizer has already given it this form."""
    if isinstance(x, ByteCodes):
        return x
    shape, nearest, rest = (len(x.codes), 1), None, None
    if x.zero_point is not None:
        # Brevitas subtracts a float32 zero-point from 16-bit codes, and torch rounds it first.
        nearest, rest = split_zero_point(x.zero_point.to(x.codes.dtype).expand(shape), element)
    return ByteCodes(
        *(to_bytes(x.codes, element), x.scale, x.zero_point, x.group_size, x.shard),
        offset=offset_of(element),
        token_scale=x.scale.expand(shape).to(torch.float32, copy=True),
        nearest=nearest,
        rest=rest,
    )
