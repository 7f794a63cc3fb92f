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
from .panels import LANES, STEP

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
# Hardware prefetchers stop at each page's end.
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
    """A switch: the body of a loop over this emits the code of each case."""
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
    """Float16 bits to float32, by hand: without F16C, LLVM calls a library that numba lacks."""
    size = b.and_(halves, _like(halves, 0x7FFF))
    special = b.icmp_signed(">=", size, _like(size, 0x7C00))
    rebias = b.select(special, _like(size, 224 << 23), _like(size, 112 << 23))
    normal = b.add(b.shl(size, _like(size, 13)), rebias)
    subnormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS([2.0**-24] * LANES)), size.type)
    magnitude = b.select(b.icmp_signed("<", size, _like(size, 0x400)), subnormal, normal)
    return b.or_(magnitude, b.shl(b.xor(halves, size), _like(size, 16)))


@intrinsic
def widen(typing: Any, target: Any, source: Any, index: Any, dtype: Any) -> Any:
    """Copy a panel's worth of numbers, from `source[index]` on, as float32. Address 0 has zeros."""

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


def _parse(variant: Any) -> tuple[int, bool, int]:
    """Bits, sign and the most tokens at a time, from such as "uint4_8". Tuples lose constness."""
    element, widest = variant.literal_value.split("_")
    return int(element[-1]), element.startswith("int"), int(widest)


def _decode(b: Any, words: Any, zero_point: Any, position: int, bits: int, signed: bool) -> Any:
    """The code at `position` in each 32-bit word, less the zero-point, with one rounding."""
    below, above = bits * position, 32 - bits * (position + 1)
    if signed or not above:
        shift = b.ashr if signed else b.lshr
        codes = shift(b.shl(words, _like(words, above)), _like(words, 32 - bits))
        return b.fsub(b.sitofp(codes, FLOATS), zero_point)
    # An unsigned code needs no shift of its own: a power of two does that in the subtraction.
    codes = b.sitofp(b.and_(words, _like(words, (1 << bits) - 1 << below)), FLOATS)
    return _multiply_add(b, codes, _like(codes, 2.0**-below), b.fneg(zero_point))


@intrinsic
def add_float_products(
    typing: Any, totals: Any, scale: Any, zero_point: Any, span: Any, variant: Any
) -> Any:
    """`totals[token, lane] += scale[lane] * sum((code - zero_point[lane]) * x[token])`.

    `span` is (address of the codes, rows of the panel, address of x, bytes from one token to the
    next, tokens, columns). `variant` is a constant string: see `_parse`.
    """
    bits, signed, widest = _parse(variant)
    per_word = 32 // bits

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        totals, scale, zero_point = (b.bitcast(p, FLOATS.as_pointer()) for p in arguments[:3])
        packed, height, x, pitch, tokens, columns = cgutils.unpack_tuple(b, arguments[3])
        # Taking the zero-point out of the sum would save a subtraction, but cancel digits.
        zero = b.load(zero_point, align=4)
        for block in _blocks(b, tokens, widest):
            # A lone token alternates between two sums, to hide the multiply-add's latency.
            chains = 2 if block == 1 else 1
            sums = [_zeroed(b, FLOATS, chains) for _ in range(block)]
            with cgutils.for_range(b, b.udiv(columns, I64(STEP))) as loop:
                codes_at = _at(b, packed, STEP * bits // 8, b.mul(loop.index, height))
                x_at = _at(b, x, 4 * STEP, loop.index)
                for column in range(STEP):
                    word, position = divmod(column, per_word)
                    if position == 0:
                        address = _at(b, codes_at, 4 * word, height)
                        _prefetch(b, address)
                        words = _load(b, address, _vector(I32))
                    weights = _decode(b, words, zero, position, bits, signed)
                    for token in range(block):
                        address = _at(b, b.add(x_at, I64(4 * column)), token, pitch)
                        value, slot = _broadcast(b, address, F32), sums[token][column % chains]
                        b.store(_multiply_add(b, weights, value, b.load(slot)), slot)
            for token, slots in enumerate(sums):
                whole, total = b.load(slots[0]), b.gep(totals, [I64(token)])
                for slot in slots[1:]:
                    whole = b.fadd(whole, b.load(slot))
                whole = _multiply_add(b, whole, b.load(scale, align=4), b.load(total, align=4))
                b.store(whole, total, align=4)

    return types.void(totals, scale, zero_point, types.UniTuple(types.int64, 6), variant), emit


@intrinsic
def add_integer_products(typing: Any, totals: Any, span: Any, variant: Any) -> Any:
    """`totals[token, lane] += sum(code * x[token])`, for int16 x and float64 totals.

    The sum itself is int32. `span` and `variant` are as in `add_float_products`.
    """
    _, signed, widest = _parse(variant)
    pairs, doubles = _vector(I32, 2 * LANES), _vector(ir.DoubleType())
    evens, odds = list(range(0, 2 * LANES, 2)), list(range(1, 2 * LANES, 2))

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        totals = b.bitcast(arguments[0], doubles.as_pointer())
        packed, height, x, pitch, tokens, columns = cgutils.unpack_tuple(b, arguments[1])
        for block in _blocks(b, tokens, widest):
            sums = _zeroed(b, _vector(I32), block)
            with cgutils.for_range(b, b.udiv(columns, I64(STEP))) as loop:
                codes_at = _at(b, packed, STEP, b.mul(loop.index, height))
                x_at = _at(b, x, 2 * STEP, loop.index)
                for column in range(0, STEP, 2):
                    address = _at(b, codes_at, column, height)
                    if column % 4 == 0:
                        _prefetch(b, address)
                    codes = _load(b, address, _vector(I8, 2 * LANES))
                    codes = b.sext(codes, pairs) if signed else b.zext(codes, pairs)
                    for token, slot in enumerate(sums):
                        address = _at(b, b.add(x_at, I64(2 * column)), token, pitch)
                        pair = b.bitcast(_broadcast(b, address, I32), _vector(I16, 2 * LANES))
                        # LLVM knows this shape as pmaddwd, or with VNNI as vpdpwssd.
                        products = b.mul(codes, b.sext(pair, pairs))
                        both = b.add(_pick(b, products, evens), _pick(b, products, odds))
                        b.store(b.add(b.load(slot), both), slot)
            for token, slot in enumerate(sums):
                total = b.gep(totals, [I64(token)])
                whole = b.fadd(b.load(total, align=8), b.sitofp(b.load(slot), doubles))
                b.store(whole, total, align=8)

    return types.void(totals, types.UniTuple(types.int64, 6), variant), emit
