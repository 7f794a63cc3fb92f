"""The CPU kernels' inner loops, as LLVM vector code that names no instruction set.

Each intrinsic is a typing function, which numba calls with its arguments' types, around a function
that emits the code with the builder `b`.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .memory import intrinsic
from .panels import LANES, step

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
# The loops prefetch this far ahead, because hardware prefetchers stop at each page's end.
_PREFETCH_BYTES = 2048


def _vector(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def _like(vector: Any, number: float) -> Any:
    return vector.type([number] * vector.type.count)


def _load(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def _at(b: Any, address: Any, index: int, stride: Any) -> Any:
    return b.add(address, b.mul(I64(index), stride))


def _pick(b: Any, vector: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(vector, vector, _vector(I32, len(lanes))(lanes))


def _splat(b: Any, number: Any, element: Any = I32) -> Any:
    return _pick(b, b.bitcast(b.trunc(number, element), _vector(element, 1)), [0] * LANES)


def _broadcast(b: Any, address: Any, element: Any) -> Any:
    return _pick(b, _load(b, address, _vector(element, 1)), [0] * LANES)


def _call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def _multiply_add(b: Any, left: Any, right: Any, addend: Any) -> Any:
    return _call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


def _prefetch(b: Any, address: Any) -> None:
    ahead = b.inttoptr(b.add(address, I64(_PREFETCH_BYTES)), I8.as_pointer())
    _call(b, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))


def _cases(b: Any, value: Any, cases: list[int]) -> Iterator[int]:
    """Emits a switch on `value`. The caller loops over this, and emits the code of each case."""
    end = b.append_basic_block()
    switch = b.switch(value, end)
    for case in cases:
        block = b.append_basic_block()
        switch.add_case(I64(case), block)
        b.position_at_end(block)
        yield case
        b.branch(end)
    b.position_at_end(end)


def _blocks(b: Any, tokens: Any, widest: int) -> Iterator[int]:
    return _cases(b, tokens, [1 << power for power in range(widest.bit_length())])


def _zeroed(b: Any, kind: Any, count: int) -> list[Any]:
    return [cgutils.alloca_once_value(b, kind(None)) for _ in range(count)]


def _from_half(b: Any, halves: Any) -> Any:
    """Converts float16 bits to float32 bits with basic operations.

    Without F16C, LLVM's own conversion calls a library function that numba lacks.
    """
    size = b.and_(halves, _like(halves, 0x7FFF))
    special = b.icmp_signed(">=", size, _like(size, 0x7C00))
    rebias = b.select(special, _like(size, 224 << 23), _like(size, 112 << 23))
    normal = b.add(b.shl(size, _like(size, 13)), rebias)
    subnormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS([2.0**-24] * LANES)), size.type)
    magnitude = b.select(b.icmp_signed("<", size, _like(size, 0x400)), subnormal, normal)
    return b.or_(magnitude, b.shl(b.xor(halves, size), _like(size, 16)))


@intrinsic
def widen(typing: Any, target: Any, source: Any, index: Any, dtype: Any) -> Any:
    """Copies `LANES` numbers from `source[index]` on, as float32. A null `source` gives zeros."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        target, source, index, dtype = arguments
        words = _vector(I32)
        for case in _cases(b, b.select(cgutils.is_null(b, source), I64(-1), dtype), [-1, 0, 1, 2]):
            if case < 0:
                bits = words(None)
            elif case == 0:
                bits = _load(b, _at(b, source, 4, index), words)
            else:
                bits = b.zext(_load(b, _at(b, source, 2, index), _vector(I16)), words)
                bits = b.shl(bits, _like(bits, 16)) if case == 1 else _from_half(b, bits)
            b.store(bits, b.bitcast(target, words.as_pointer()), align=4)

    return types.void(target, types.int64, types.int64, types.int64), emit


def _parse(variant: Any) -> tuple[str, int, int]:
    """Splits a variant such as "uint_4_8" into kind, bits and the most tokens at a time.

    The variant is a string because numba would not keep a tuple's items as compile-time constants.
    """
    kind, bits, widest = variant.literal_value.split("_")
    return kind, int(bits), int(widest)


class _Decoder:
    """Emits code that decodes a panel's codes minus their zero-points, with at most one rounding.

    Applying the zero-point after the sum would save a subtraction, but lose digits to cancellation.
    """

    def __init__(self, b: Any, variant: Any, zero_point: Any, source: Any) -> None:
        """`source` is (address of the codes, rows of the panel, columns, mantissa bits, bias)."""
        self._b, (self._kind, self._bits, _) = b, _parse(variant)
        self._packed, self._height, columns, mantissa, bias = cgutils.unpack_tuple(b, source)
        self.step = step(self._bits)
        self.passes = b.udiv(columns, I64(self.step))
        self._zero = b.load(b.bitcast(zero_point, FLOATS.as_pointer()), align=4)
        self._word = 16 if self._kind == "half" else 32
        if self._kind == "half":
            lowest = b.sub(I64(10), mantissa)
            self._shift = _splat(b, b.sub(I64(16 - self._bits), lowest), I16)
            mask = b.or_(b.shl(I64((1 << self._bits - 1) - 1), lowest), I64(1 << 15))
            self._mask = _splat(b, mask, I16)
            self._factor = b.bitcast(_splat(b, b.shl(b.sub(I64(127 + 15), bias), I64(23))), FLOATS)
        if self._kind == "float":
            lowest = b.sub(I64(23), mantissa)
            self._shift = _splat(b, b.sub(I64(32 - self._bits), lowest))
            self._mask = _splat(b, b.shl(I64((1 << self._bits - 1) - 1), lowest))
            self._rebias = _splat(b, b.shl(b.sub(I64(127), bias), I64(23)))
            smallest = b.add(self._rebias, _like(self._rebias, 1 << 23))
            self._minus_smallest_normal = b.fneg(b.bitcast(smallest, FLOATS))

    def scale(self, address: Any) -> Any:
        """Loads the scales. They also undo the power of two that decoding as float16 is off by."""
        scale = self._b.load(self._b.bitcast(address, FLOATS.as_pointer()), align=4)
        return self._b.fmul(scale, self._factor) if self._kind == "half" else scale

    def columns(self, index: Any) -> Iterator[Any]:
        """The weights of each column in one pass."""
        b, bits, size = self._b, self._bits, self._word
        first = _at(b, self._packed, self.step * bits // 8, b.mul(index, self._height))
        words: list[Any] = []
        for column in range(self.step):
            word, below = divmod(column * bits, size)
            if size * len(words) < (column + 1) * bits:
                address = _at(b, first, size // 8 * len(words), self._height)
                if size * len(words) % 32 == 0 and self._kind != "decoded":
                    _prefetch(b, address)
                words.append(_load(b, address, _vector(ir.IntType(size))))
            yield self._decode(words[word:], below)

    def _decode(self, words: list[Any], below: int) -> Any:
        b, bits, word = self._b, self._bits, words[0]
        above = self._word - below - bits
        if self._kind == "decoded":
            return b.bitcast(word, FLOATS)
        if self._kind == "uint" and above > 0:
            # No shift is needed: the multiply-add scales the masked code by a power of two.
            codes = b.sitofp(b.and_(word, _like(word, (1 << bits) - 1 << below)), FLOATS)
            return _multiply_add(b, codes, _like(codes, 2.0**-below), b.fneg(self._zero))
        if above >= 0:
            top = b.shl(word, _like(word, above))
        else:
            top = b.or_(
                b.shl(words[1], _like(word, self._word + above)), b.lshr(word, _like(word, -above))
            )
        if self._kind == "float":
            return self._minifloat(top)
        if self._kind == "half":
            half = b.and_(b.ashr(top, self._shift), self._mask)
            return b.fpext(b.bitcast(half, _vector(ir.HalfType())), FLOATS)
        shift = b.ashr if self._kind == "int" else b.lshr
        return b.fsub(b.sitofp(shift(top, _like(top, 32 - bits)), FLOATS), self._zero)

    def _minifloat(self, top: Any) -> Any:
        """Decodes without float32 subnormals, because some processors are slow on them."""
        b = self._b
        normal = b.bitcast(
            b.add(b.and_(b.lshr(top, self._shift), self._mask), self._rebias), FLOATS
        )
        # A subnormal code was decoded with an implicit leading one, so subtract that.
        subnormal = _multiply_add(b, normal, _like(normal, 2.0), self._minus_smallest_normal)
        size = b.select(b.fcmp_ordered("<", subnormal, normal), subnormal, normal)
        return b.bitcast(b.or_(b.bitcast(size, top.type), b.and_(top, _like(top, 1 << 31))), FLOATS)


_SOURCE = types.UniTuple(types.int64, 5)


@intrinsic
def add_float_products(
    typing: Any, totals: Any, scale: Any, zero_point: Any, source: Any, inputs: Any, variant: Any
) -> Any:
    """`totals[token, lane] += scale[lane] * sum((code - zero_point[lane]) * x[token])`.

    `inputs` is (address of x, bytes from one token to the next, tokens). See also `_Decoder`.
    """

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        decoder = _Decoder(b, variant, *arguments[2:4])
        totals, scale = b.bitcast(arguments[0], FLOATS.as_pointer()), decoder.scale(arguments[1])
        x, pitch, tokens = cgutils.unpack_tuple(b, arguments[4])
        for block in _blocks(b, tokens, _parse(variant)[2]):
            # A lone token alternates between two sums, to hide the multiply-add's latency.
            chains = 2 if block == 1 else 1
            sums = [_zeroed(b, FLOATS, chains) for _ in range(block)]
            with cgutils.for_range(b, decoder.passes) as loop:
                x_at = _at(b, x, 4 * decoder.step, loop.index)
                for column, weights in enumerate(decoder.columns(loop.index)):
                    for token in range(block):
                        address = _at(b, b.add(x_at, I64(4 * column)), token, pitch)
                        value, slot = _broadcast(b, address, F32), sums[token][column % chains]
                        b.store(_multiply_add(b, weights, value, b.load(slot)), slot)
            for token, slots in enumerate(sums):
                whole, total = b.load(slots[0]), b.gep(totals, [I64(token)])
                for slot in slots[1:]:
                    whole = b.fadd(whole, b.load(slot))
                whole = _multiply_add(b, whole, scale, b.load(total, align=4))
                b.store(whole, total, align=4)

    inputs = types.UniTuple(types.int64, 3)
    return types.void(totals, scale, zero_point, _SOURCE, inputs, variant), emit


@intrinsic
def store_weights(
    typing: Any, target: Any, pitch: Any, scale: Any, zero_point: Any, source: Any, variant: Any
) -> Any:
    """`target[column, lane] = scale[lane] * (code - zero_point[lane])`, with `pitch` in bytes."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        target, pitch = arguments[:2]
        decoder = _Decoder(b, variant, *arguments[3:5])
        scale = decoder.scale(arguments[2])
        with cgutils.for_range(b, decoder.passes) as loop:
            first = _at(b, target, decoder.step, b.mul(loop.index, pitch))
            for column, weights in enumerate(decoder.columns(loop.index)):
                address = b.inttoptr(_at(b, first, column, pitch), FLOATS.as_pointer())
                b.store(b.fmul(weights, scale), address, align=4)

    return types.void(types.int64, types.int64, scale, zero_point, _SOURCE, variant), emit


@intrinsic
def add_integer_products(typing: Any, totals: Any, span: Any, variant: Any) -> Any:
    """`totals[token, lane] += sum(code * x[token])`, for int16 x and float64 totals.

    The sum itself is int32. `span` is (address of the codes, rows of the panel, address of x, bytes
    from one token to the next, tokens, columns).
    """
    kind, bits, widest = _parse(variant)
    signed, stride = kind == "int", step(bits)
    pairs, doubles = _vector(I32, 2 * LANES), _vector(ir.DoubleType())
    evens, odds = list(range(0, 2 * LANES, 2)), list(range(1, 2 * LANES, 2))

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        totals = b.bitcast(arguments[0], doubles.as_pointer())
        packed, height, x, pitch, tokens, columns = cgutils.unpack_tuple(b, arguments[1])
        for block in _blocks(b, tokens, widest):
            sums = _zeroed(b, _vector(I32), block)
            with cgutils.for_range(b, b.udiv(columns, I64(stride))) as loop:
                codes_at = _at(b, packed, stride, b.mul(loop.index, height))
                x_at = _at(b, x, 2 * stride, loop.index)
                for column in range(0, stride, 2):
                    address = _at(b, codes_at, column, height)
                    if column % 4 == 0:
                        _prefetch(b, address)
                    codes = _load(b, address, _vector(I8, 2 * LANES))
                    codes = b.sext(codes, pairs) if signed else b.zext(codes, pairs)
                    for token, slot in enumerate(sums):
                        address = _at(b, b.add(x_at, I64(2 * column)), token, pitch)
                        pair = b.bitcast(_broadcast(b, address, I32), _vector(I16, 2 * LANES))
                        # LLVM compiles this pattern to pmaddwd, or with VNNI to vpdpwssd.
                        products = b.mul(codes, b.sext(pair, pairs))
                        both = b.add(_pick(b, products, evens), _pick(b, products, odds))
                        b.store(b.add(b.load(slot), both), slot)
            for token, slot in enumerate(sums):
                total = b.gep(totals, [I64(token)])
                whole = b.fadd(b.load(total, align=8), b.sitofp(b.load(slot), doubles))
                b.store(whole, total, align=8)

    return types.void(totals, types.UniTuple(types.int64, 6), variant), emit
