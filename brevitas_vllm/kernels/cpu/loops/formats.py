"""The inner loops that decode a panel's weights.

A format is a string such as "uint_4", since numba would not keep a tuple's items as constants. Its
kind is "int", "uint", "float", "half" (a minifloat that fits a float16), or "lookup" (4 bits, which
a table turns into bfloat16).

As bfloat16, a word holds the columns `i` and `i + 4` of each eight, since that is how 4-bit codes
come out of a word's two halves.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..panels import COLUMNS_PER_WORD, FEW_TOKENS, step
from . import vectors as v
from .dots import DOTS, Sums
from .memory import intrinsic
from .target import HAS_BFLOAT16_DOT, LANES
from .vectors import FLOATS, I16, I64, WORDS, like

# The addresses of the codes, of float32 scales and zero-points and of the table; the rows of the
# panel; the columns to decode; and a minifloat's mantissa bits and exponent bias.
_SOURCE = types.UniTuple(types.int64, 8)


class _Decoder:
    """Emits code that decodes a panel's codes minus their zero-points, with at most one rounding.

    Applying the zero-point after the sum would save a subtraction, but lose digits to cancellation.
    """

    def __init__(self, b: Any, name: Any, source: Any) -> None:
        self._kind, bits = name.literal_value.split("_")
        self._b, self._bits = b, int(bits)
        self._packed, scale, zero_point, table, self._height, columns, mantissa, bias = (
            cgutils.unpack_tuple(b, source)
        )
        self.step = step(self._bits)
        self.passes = b.udiv(columns, I64(self.step))
        self.scale, self._zero = v.load(b, scale, FLOATS), v.load(b, zero_point, FLOATS)
        self.dot = "bfloat16" if self._kind == "lookup" else "float32"
        self._word = 16 if self._kind == "half" else 32
        if self._kind == "lookup":
            # The table's 32 entries are -16 to -1, and then the values of the 16 codes.
            self._table = v.pick(b, v.load(b, table, v.vector(I16, 32)), [*range(32)] * 2)
            offset = b.sub(WORDS([16] * LANES), b.fptosi(self._zero, WORDS))
            self._offsets = b.mul(offset, like(offset, 0x01010101))
        if self._kind == "half":
            lowest = b.sub(I64(10), mantissa)
            self._shift = v.splat(b, b.sub(I64(16 - self._bits), lowest), I16)
            mask = b.or_(b.shl(I64((1 << self._bits - 1) - 1), lowest), I64(1 << 15))
            self._mask = v.splat(b, mask, I16)
            # The scale also undoes the power of two that decoding as float16 is off by.
            factor = v.splat(b, b.shl(b.sub(I64(127 + 15), bias), I64(23)))
            self.scale = b.fmul(self.scale, b.bitcast(factor, FLOATS))
        if self._kind == "float":
            lowest = b.sub(I64(23), mantissa)
            self._shift = v.splat(b, b.sub(I64(32 - self._bits), lowest))
            self._mask = v.splat(b, b.shl(I64((1 << self._bits - 1) - 1), lowest))
            self._rebias = v.splat(b, b.shl(b.sub(I64(127), bias), I64(23)))
            smallest = b.add(self._rebias, like(self._rebias, 1 << 23))
            self._minus_smallest_normal = b.fneg(b.bitcast(smallest, FLOATS))

    def words(self, index: Any) -> Iterator[Any]:
        """The weights of one pass, as `dot` takes them."""
        b, bits, size = self._b, self._bits, self._word
        first = v.at(b, self._packed, self.step * bits // 8, b.mul(index, self._height))
        if self._kind == "lookup":
            yield from self._look_up(v.load_weights(b, first, WORDS))
            return
        words: list[Any] = []
        for column in range(self.step):
            word, below = divmod(column * bits, size)
            if size * len(words) < (column + 1) * bits:
                address = v.at(b, first, size // 8 * len(words), self._height)
                words.append(v.load_weights(b, address, v.vector(ir.IntType(size))))
            yield self._decode(words[word:], below)

    def columns(self, index: Any) -> list[Any]:
        """The weights of each column in one pass, as float32."""
        b, words = self._b, list(self.words(index))
        if self._kind != "lookup":
            return words
        low = [b.shl(word, like(word, 16)) for word in words]
        high = [b.and_(word, like(word, 0xFFFF0000)) for word in words]
        return [b.bitcast(bits, FLOATS) for bits in low + high]

    def _look_up(self, word: Any) -> Iterator[Any]:
        """Each byte becomes an index. The instruction reads only the lowest five bits of 16."""
        b = self._b
        nibbles = word, b.lshr(word, like(word, 4))
        indices = [b.add(b.and_(n, like(n, 0x0F0F0F0F)), self._offsets) for n in nibbles]
        for shift in 0, 8:
            for own in indices:
                halves = b.bitcast(b.lshr(own, like(own, shift)), self._table.type)
                yield b.bitcast(v.avx512(b, "avx512.permvar.hi", self._table, halves), WORDS)

    def _decode(self, words: list[Any], below: int) -> Any:
        b, bits, word = self._b, self._bits, words[0]
        above = self._word - below - bits
        if self._kind == "uint" and above > 0:
            # No shift is needed: the multiply-add scales the masked code by a power of two.
            codes = b.sitofp(b.and_(word, like(word, (1 << bits) - 1 << below)), FLOATS)
            return v.multiply_add(b, codes, like(codes, 2.0**-below), b.fneg(self._zero))
        if above >= 0:
            top = b.shl(word, like(word, above))
        else:
            top = b.or_(
                b.shl(words[1], like(word, self._word + above)), b.lshr(word, like(word, -above))
            )
        if self._kind == "float":
            return self._minifloat(top)
        if self._kind == "half":
            half = b.and_(b.ashr(top, self._shift), self._mask)
            return b.fpext(b.bitcast(half, v.vector(ir.HalfType())), FLOATS)
        shift = b.ashr if self._kind == "int" else b.lshr
        return b.fsub(b.sitofp(shift(top, like(top, 32 - bits)), FLOATS), self._zero)

    def _minifloat(self, top: Any) -> Any:
        """Decodes without float32 subnormals, because some processors are slow on them."""
        b = self._b
        normal = b.bitcast(
            b.add(b.and_(b.lshr(top, self._shift), self._mask), self._rebias), FLOATS
        )
        # A subnormal code was decoded with an implicit leading one, so subtract that.
        subnormal = v.multiply_add(b, normal, like(normal, 2.0), self._minus_smallest_normal)
        size = b.select(b.fcmp_ordered("<", subnormal, normal), subnormal, normal)
        return b.bitcast(b.or_(b.bitcast(size, top.type), b.and_(top, like(top, 1 << 31))), FLOATS)


@intrinsic
def add_decoded_products(
    typing: Any, totals: Any, x: Any, tokens: Any, source: Any, name: Any
) -> Any:
    """`totals[token, lane] += scale[lane] * sum((code - zero_point[lane]) * x[token])`."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        totals, x, tokens, source, _ = arguments
        decoder = _Decoder(b, name, source)
        stride = 4 * decoder.step // COLUMNS_PER_WORD[decoder.dot]
        for count in v.cases(b, tokens, range(1, FEW_TOKENS + 1)):
            sums = Sums(b, DOTS[decoder.dot], count)
            with cgutils.for_range(b, decoder.passes) as loop:
                for word, weights in enumerate(decoder.words(loop.index)):
                    sums.add(weights, v.at(b, x, stride, loop.index), word)
            sums.add_to(totals, decoder.scale)

    return types.void(*[types.int64] * 3, _SOURCE, name), emit


def _in_pairs(b: Any, columns: list[Any]) -> list[Any]:
    """Rounds to bfloat16, and so gives the weights that Brevitas multiplies by."""
    # In each register, the instruction puts its second operand's lanes before its first one's.
    half, register = LANES // 2, v.vector(v.BFLOAT)
    in_turn = [lane + lane // half * half + side for lane in range(LANES) for side in (0, half)]
    pairs = [
        v.avx512(b, "avx512bf16.cvtne2ps2bf16", columns[i + 4], columns[i], result=register)
        for i in range(len(columns))
        if i % 8 < 4
    ]
    return [v.pick(b, b.bitcast(pair, v.vector(I16, 2 * LANES)), in_turn) for pair in pairs]


@intrinsic
def store_weights(
    typing: Any, target: Any, pitch: Any, per_word: Any, source: Any, name: Any
) -> Any:
    """`target[word, lane] = scale[lane] * (code - zero_point[lane])`, with `pitch` in bytes.

    A word has one float32 or two bfloat16, as `per_word` says.
    """

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        target, pitch, per_word, source, _ = arguments
        decoder = _Decoder(b, name, source)
        for count in v.cases(b, per_word, [1, 2] if HAS_BFLOAT16_DOT else [1]):
            with cgutils.for_range(b, decoder.passes) as loop:
                first = v.at(b, target, decoder.step // count, b.mul(loop.index, pitch))
                columns = [b.fmul(own, decoder.scale) for own in decoder.columns(loop.index)]
                for word, weights in enumerate(columns if count == 1 else _in_pairs(b, columns)):
                    v.store(b, weights, v.at(b, first, word, pitch))

    return types.void(*[types.int64] * 3, _SOURCE, name), emit
