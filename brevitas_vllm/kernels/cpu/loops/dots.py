"""The dot products that processors offer, and the inner loop that multiplies a block of tokens.

Each multiplies one word of each of a panel's rows by one word of the input, and adds to the sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from ..panels import SPAN_BYTES
from . import vectors as v
from .memory import intrinsic
from .target import LANES, WIDEST_BLOCK
from .vectors import FLOATS, I8, I16, I32, I64, VECTOR_BYTES, WORDS

_PAIRS = v.vector(I32, 2 * LANES)


def _float32(b: Any, sums: Any, weights: Any, x: Any) -> Any:
    return v.multiply_add(b, b.bitcast(weights, FLOATS), b.bitcast(x, FLOATS), sums)


def _bfloat16(b: Any, sums: Any, weights: Any, x: Any) -> Any:
    pairs = (b.bitcast(words, v.vector(v.BFLOAT, 2 * LANES)) for words in (weights, x))
    return v.avx512(b, "avx512bf16.dpbf16ps", sums, *pairs)


def _int16(b: Any, sums: Any, weights: Any, x: Any) -> Any:
    """LLVM compiles this pattern to pmaddwd, or to the like on another processor."""
    codes = b.zext(b.bitcast(weights, v.vector(I8, 2 * LANES)), _PAIRS)
    products = b.mul(codes, b.sext(b.bitcast(x, v.vector(I16, 2 * LANES)), _PAIRS))
    both = b.add(*(v.pick(b, products, range(first, 2 * LANES, 2)) for first in (0, 1)))
    return b.add(sums, both)


def _int8(b: Any, sums: Any, weights: Any, x: Any) -> Any:
    """VNNI takes unsigned weights and a signed input. Unlike pmaddubsw, it does not saturate."""
    return v.avx512(b, "avx512.vpdpbusd", sums, weights, x)


class Dot(NamedTuple):
    add: Callable[[Any, Any, Any, Any], Any]
    sums: Any
    weights: Any


DOTS = {
    "float32": Dot(_float32, FLOATS, WORDS),
    "bfloat16": Dot(_bfloat16, FLOATS, WORDS),
    "int16": Dot(_int16, WORDS, v.vector(I16)),
    "int8": Dot(_int8, WORDS, WORDS),
}


class Sums:
    """Emits the sums of a block of tokens, which stay in registers."""

    def __init__(self, b: Any, dot: Dot, tokens: int) -> None:
        self._b, self._dot = b, dot
        # A lone token alternates between two sums, to hide the latency of the dot product.
        self._chains = 2 if tokens == 1 else 1
        zeros = dot.sums(None)
        self._slots = [
            [cgutils.alloca_once_value(b, zeros) for _ in range(self._chains)]
            for _ in range(tokens)
        ]

    def add(self, weights: Any, x: Any, word: int) -> None:
        """Adds the products with this word of each token's span, counted from the address `x`."""
        b = self._b
        for token, slots in enumerate(self._slots):
            value = v.load(b, v.at(b, x, token * SPAN_BYTES + 4 * word), v.vector(I32, 1))
            slot, words = slots[word % self._chains], v.pick(b, value, [0] * LANES)
            b.store(self._dot.add(b, b.load(slot), weights, words), slot)

    def add_to(self, totals: Any, scale: Any = None) -> None:
        b = self._b
        plus = b.fadd if self._dot.sums == FLOATS else b.add
        for token, slots in enumerate(self._slots):
            address, own = v.at(b, totals, token * VECTOR_BYTES), b.load(slots[0])
            for slot in slots[1:]:
                own = plus(own, b.load(slot))
            total = v.load(b, address, self._dot.sums)
            v.store(b, v.multiply_add(b, own, scale, total) if scale else plus(own, total), address)


@intrinsic
def add_products(typing: Any, block: Any, name: Any) -> Any:
    """`totals[token, lane] += sum(weights[word, lane] * x[token, word])`.

    `block` is (totals, weights, bytes from one word of weights to the next, x, tokens, words).
    """
    dot = DOTS[name.literal_value]

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        totals, weights, pitch, x, tokens, words = cgutils.unpack_tuple(b, arguments[0])
        # Integer weights come from memory, and the others from the buffer of decoded weights.
        load = v.load_weights if dot.sums == WORDS else v.load
        for count in v.cases(b, tokens, [1 << power for power in range(WIDEST_BLOCK.bit_length())]):
            sums = Sums(b, dot, count)
            with cgutils.for_range(b, b.lshr(words, I64(1))) as loop:
                first = v.at(b, weights, 2, b.mul(loop.index, pitch))
                if count == WIDEST_BLOCK:
                    v.prefetch(b, v.at(b, x, 8 * count, loop.index), count * SPAN_BYTES)
                for word in range(2):
                    own = load(b, v.at(b, first, word, pitch), dot.weights)
                    sums.add(own, v.at(b, x, 8, loop.index), word)
            sums.add_to(totals)

    return types.void(types.UniTuple(types.int64, 6), name), emit
