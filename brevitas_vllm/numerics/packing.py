"""Codes at their true width: each row is a little-endian stream of bits, padded to a byte."""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from .specs import Element, FloatFormat, IntFormat, packed_width


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes they fill."""
    span = math.lcm(bits, 8)
    return span // bits, span // 8


def _overlaps(bits: int) -> Iterator[tuple[int, int, int]]:
    """Yields (code, byte, offset) for each code and byte that overlap within one `_period`.

    The offset is the bit of that byte at which the code starts, and is negative if it starts
    earlier.
    """
    for code in range(_period(bits)[0]):
        for byte in range(code * bits // 8, packed_width(code + 1, bits)):
            yield code, byte, code * bits - byte * 8


def _shift(values: Tensor, left: int) -> Tensor:
    return values << left if left >= 0 else values >> -left


def _in_periods(rows: Tensor, length: int) -> Tensor:
    return torch.unflatten(pad(rows, (0, -rows.shape[1] % length)), 1, (-1, length)).int()


def pack(patterns: Tensor, bits: int) -> Tensor:
    """Pack [rows, columns] bit patterns, each below `2**bits`, into uint8."""
    codes_per_period, bytes_per_period = _period(bits)
    codes = _in_periods(patterns, codes_per_period)
    packed = codes.new_zeros(*codes.shape[:2], bytes_per_period)
    for code, byte, offset in _overlaps(bits):
        packed[..., byte] |= _shift(codes[..., code], offset) & 0xFF
    return packed.flatten(1)[:, : packed_width(patterns.shape[1], bits)].byte().contiguous()


def unpack(packed: Tensor, bits: int, columns: int) -> Tensor:
    """The inverse of `pack`, as int32."""
    codes_per_period, bytes_per_period = _period(bits)
    stream = _in_periods(packed, bytes_per_period)
    codes = stream.new_zeros(*stream.shape[:2], codes_per_period)
    for code, byte, offset in _overlaps(bits):
        codes[..., code] |= _shift(stream[..., byte], -offset)
    return codes.flatten(1)[:, :columns] & (1 << bits) - 1


def slice_packed(packed: Tensor, bits: int, start: int, stop: int) -> Tensor:
    """Columns `start` to `stop`, packed, also where a boundary falls inside a byte."""
    if start * bits % 8 == 0 and stop * bits % 8 == 0:
        return packed[:, start * bits // 8 : stop * bits // 8]
    return pack(unpack(packed, bits, stop)[:, start:], bits)


def _magnitudes(element: FloatFormat) -> Tensor:
    """The value of each bit pattern without its sign, in rising order."""
    patterns = torch.arange(1 << element.bits - 1, device="cpu")
    exponent = patterns >> element.mantissa_bits
    leading_one = 1 << element.mantissa_bits
    significand = patterns % leading_one + leading_one * (exponent > 0)
    step = (exponent - 1).clamp_min(0) + element.min_step_exponent
    return significand * step.double().exp2()


@cache
def code_table(element: Element, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The code that each bit pattern stands for. Patterns that a format reserves give NaN."""
    if isinstance(element, IntFormat):
        codes = torch.arange(1 << element.bits, dtype=torch.float64, device="cpu")
        if element.signed:
            codes[len(codes) // 2 :] -= len(codes)
    else:
        magnitudes = _magnitudes(element)
        magnitudes[magnitudes > element.max_value] = math.nan
        codes = torch.cat([magnitudes, -magnitudes])
    return codes.to(dtype).to(device)


def to_patterns(codes: Tensor, element: Element) -> Tensor:
    """Two's complement for integers; sign, exponent and mantissa for floats, with no minus zero."""
    if isinstance(element, IntFormat):
        return codes.int() & (1 << element.bits) - 1
    magnitudes = _magnitudes(element).to(codes.device)
    index = torch.bucketize(codes.double().abs().contiguous(), magnitudes, out_int32=True)
    return index.clamp_max(len(magnitudes) - 1) + len(magnitudes) * (codes < 0).int()
