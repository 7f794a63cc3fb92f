"""Turns packed words into the values of their codes, in a way for each kind of GPU.

`words` is a tuple of tiles. Read from the lowest bit of the first to the highest of the last, they
hold one field for each slab of a period; see gpu/decode.py. Integer codes are stored unsigned.

None converts an integer to a float, which is slow. Each makes the field part of a float's bits.
"""

import triton
import triton.language as tl

from .common import INTERPRETED, helper, narrow, nearest_bfloat16, view


@triton.constexpr_function
def pair_ptx(right, mask):
    """`(word >> right) & mask ^ other` on two 16-bit words at once, which Triton would split up.

    The mask leaves out the bits that the shift brings in from the other word.
    """
    shift = f"shr.b32 t, $1, {right}" if right >= 0 else f"shl.b32 t, $1, {-right}"
    return f"{{ .reg .b32 t; {shift}; lop3.b32 $0, t, {mask * 0x10001:#x}, $2, 0x6a; }}"


@helper
def _shifted(word, right: tl.constexpr, mask: tl.constexpr, other):
    if word.dtype == tl.int16 and not INTERPRETED:
        other += tl.zeros_like(word)
        moved = tl.inline_asm_elementwise(
            pair_ptx(right, mask), "=r,r,r", [word, other], tl.int16, is_pure=True, pack=2
        )
    else:
        word = word.to(tl.uint32)
        moved = (word >> right if right >= 0 else word << -right) & mask ^ other
    return moved


@helper
def _move(
    words, size: tl.constexpr, first: tl.constexpr, count: tl.constexpr, to: tl.constexpr, other
):
    """Moves `count` bits from bit `first` of the words to bit `to`, and XORs in `other`."""
    low: tl.constexpr = first % size
    own: tl.constexpr = min(count, size - low)
    moved = _shifted(words[first // size], low - to, ((1 << own) - 1) << to, other)
    if own < count:
        rest: tl.constexpr = ((1 << (count - own)) - 1) << (to + own)
        moved = _shifted(words[first // size + 1], -to - own, rest, moved)
    return moved


@helper
def _constant(number: tl.constexpr, dtype: tl.constexpr):
    return narrow(tl.full((), number, tl.float32), dtype)


@helper
def in_16_bits(words, field: tl.constexpr, zero_point, form: tl.constexpr, dtype: tl.constexpr):
    """A slab's codes minus their zero-points, two to an instruction. This needs PTX."""
    first: tl.constexpr = field * form.bits
    mantissa: tl.constexpr = dtype.fp_mantissa_width
    if form.mantissa_bits is not None:
        codes = _move(words, 16, first, form.bits - 1, mantissa - form.mantissa_bits, 0)
        codes = view(_move(words, 16, first + form.bits - 1, 1, 15, codes), dtype)
        rebias = _constant(2.0 ** (dtype.exponent_bias - form.exponent_bias), dtype)
        codes = narrow(codes * rebias, dtype)
    else:
        base: tl.constexpr = (dtype.exponent_bias + mantissa) << mantissa
        codes = view(_move(words, 16, first, min(form.bits, mantissa), 0, base), dtype)
        if form.bits > mantissa:
            # bfloat16 has no room for an eighth bit, so that bit selects 128 or 256 to subtract.
            codes -= view(_move(words, 16, first + 7, 1, 7, base | 0x80), dtype)
        excess: tl.constexpr = form.middle + (-128 if form.bits > mantissa else 1 << mantissa)
        if form.zero_point and form.whole:
            codes -= narrow(zero_point + _constant(excess, dtype), dtype)
        else:
            if excess != 0:
                codes -= _constant(excess, dtype)
            if form.zero_point:
                codes = narrow(codes - zero_point, dtype)
    return codes


@helper
def _exactly(x, dtype: tl.constexpr):
    """Narrows float32 values that `dtype` holds exactly, and so need no rounding."""
    if dtype == tl.bfloat16:
        x = view(x.to(tl.int32, bitcast=True) >> 16, dtype)
    else:
        x = x.to(dtype, fp_downcast_rounding="rtz")
    return x


@helper
def minifloats_in_32_bits(
    words, size: tl.constexpr, field: tl.constexpr, scale, form: tl.constexpr, dtype: tl.constexpr
):
    """A slab's codes times a `scale` that leaves them exact, without bfloat16 arithmetic."""
    first: tl.constexpr = field * form.bits
    if first % size + form.bits <= size:
        top = words[first // size] << (32 - form.bits - first % size)
    else:
        top = _move(words, size, first, form.bits, 32 - form.bits, 0)
    # The arithmetic shift keeps the sign in place, and the mask clears its copies.
    top = top.to(tl.int32) >> (9 - form.bits + form.mantissa_bits)
    mask: tl.constexpr = ((1 << (form.bits - 1)) - 1) << (23 - form.mantissa_bits)
    codes = (top & (mask - (1 << 31))).to(tl.float32, bitcast=True)
    return _exactly(codes * (scale * 2.0 ** (127 - form.exponent_bias)), dtype)


@helper
def integers_in_32_bits(
    words,
    size: tl.constexpr,
    field: tl.constexpr,
    zero_point,
    form: tl.constexpr,
    dtype: tl.constexpr,
):
    """A slab's codes minus their zero-points, without bfloat16 arithmetic, and a factor for them.

    A masked field is a subnormal float32 as it lies. The largest float32 power of two brings that
    to 2**-22 times the code.
    """
    first: tl.constexpr = field * form.bits
    low: tl.constexpr = first % size
    # A field that lies within the mantissa needs no shift.
    to: tl.constexpr = low if low + form.bits <= min(size, 24) else 0
    codes = _move(words, size, first, form.bits, to, 0).to(tl.float32, bitcast=True)
    small: tl.constexpr = 2.0**-22
    if form.whole:
        codes = tl.fma(codes, 2.0 ** (127 - to), (zero_point + form.middle) * -small)
    else:
        codes = tl.fma(codes, 2.0 ** (127 - to), form.middle * -small) - zero_point * small
    if dtype == tl.float16:
        codes *= 1 / small
    if form.whole:
        codes = _exactly(codes, dtype)
    else:
        codes = view(nearest_bfloat16(codes), dtype) if dtype == tl.bfloat16 else codes.to(dtype)
    return codes, 1.0 if dtype == tl.float16 else 1 / small


@helper
def one_by_one(row_at, column, columns, form: tl.constexpr):
    """The float32 codes of any columns of rows that are packed as in a checkpoint."""
    at, inside = column * form.bits, column < columns
    patterns = tl.load(row_at + at // 8, inside, 0).to(tl.int32)
    if 8 % form.bits:
        crosses = inside & (at % 8 + form.bits > 8)
        patterns |= tl.load(row_at + at // 8 + 1, crosses, 0).to(tl.int32) << 8
    patterns = (patterns >> (at % 8)) & ((1 << form.bits) - 1)
    if form.mantissa_bits is not None:
        magnitude = (patterns & ((1 << (form.bits - 1)) - 1)) << (23 - form.mantissa_bits)
        normal = (magnitude + ((127 - form.exponent_bias) << 23)).to(tl.float32, bitcast=True)
        # A subnormal code was decoded with an implicit leading one, so subtract that.
        size = tl.minimum(normal, 2 * normal - 2.0 ** (1 - form.exponent_bias))
        sign = (patterns >> (form.bits - 1)) << 31
        codes = (size.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    else:
        codes = (patterns | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + form.middle)
    return codes
