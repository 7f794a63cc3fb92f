"""Helpers for writing LLVM vector code with the builder `b`, and conversions of whole vectors.

An intrinsic is a typing function, which numba calls with its arguments' types, around a function
that emits the code. Addresses are int64s.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .memory import intrinsic
from .target import LANES

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
VECTOR_BYTES = 4 * LANES
CACHE_LINE = 64
# The loops prefetch weights this far ahead, because hardware prefetchers stop at each page's end.
_PREFETCH_BYTES = 2048


class _BFloat(ir.HalfType):  # type: ignore[misc]
    """llvmlite lacks this type of LLVM's."""

    def __str__(self) -> str:
        return "bfloat"


_BFloat._create_instance()
BFLOAT = _BFloat()


def vector(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def like(other: Any, number: float) -> Any:
    return other.type([number] * other.type.count)


def load(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def store(b: Any, value: Any, address: Any) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def at(b: Any, address: Any, count: int, stride: Any = None) -> Any:
    """`address + count * stride`, where the stride is a byte unless it is given."""
    return b.add(address, I64(count) if stride is None else b.mul(I64(count), stride))


def pick(b: Any, first: Any, lanes: Iterable[int], second: Any = None) -> Any:
    indices = list(lanes)
    return b.shuffle_vector(first, second or first, vector(I32, len(indices))(indices))


def splat(b: Any, number: Any, element: Any = I32) -> Any:
    return pick(b, b.bitcast(b.trunc(number, element), vector(element, 1)), [0] * LANES)


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def avx512(b: Any, name: str, *operands: Any, result: Any = None) -> Any:
    """Calls an instruction on each register of the operands. `result` defaults to the first's."""
    halves = []
    for half in range(2):
        own = [
            pick(b, v, range(half * v.type.count // 2, (half + 1) * v.type.count // 2))
            for v in operands
        ]
        halves.append(call(b, f"llvm.x86.{name}.512", result or own[0].type, *own))
    return pick(b, halves[0], range(2 * halves[0].type.count), halves[1])


def multiply_add(b: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


def prefetch(b: Any, address: Any, ahead: int = _PREFETCH_BYTES, level: int = 1) -> None:
    target = b.inttoptr(at(b, address, ahead), I8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(4 - level), I32(1))


def load_weights(b: Any, address: Any, kind: Any) -> Any:
    """Loads a vector that is likely to come from memory, and prefetches those that follow."""
    for line in range(0, kind.count * kind.element.width // 8, CACHE_LINE):
        prefetch(b, at(b, address, line))
    return load(b, address, kind)


def cases(b: Any, value: Any, options: Iterable[int]) -> Iterator[int]:
    """Emits a switch on `value`. The caller loops over this, and emits the code of each case."""
    end = b.append_basic_block()
    switch = b.switch(value, end)
    for case in options:
        block = b.append_basic_block()
        switch.add_case(I64(case), block)
        b.position_at_end(block)
        yield case
        b.branch(end)
    b.position_at_end(end)


def _from_half(b: Any, halves: Any) -> Any:
    """Converts float16 bits to float32 bits with basic operations.

    Without F16C, LLVM's own conversion calls a library function that numba lacks.
    """
    size = b.and_(halves, like(halves, 0x7FFF))
    special = b.icmp_signed(">=", size, like(size, 0x7C00))
    rebias = b.select(special, like(size, 224 << 23), like(size, 112 << 23))
    normal = b.add(b.shl(size, like(size, 13)), rebias)
    subnormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS([2.0**-24] * LANES)), size.type)
    magnitude = b.select(b.icmp_signed("<", size, like(size, 0x400)), subnormal, normal)
    return b.or_(magnitude, b.shl(b.xor(halves, size), like(size, 16)))


@intrinsic
def widen(typing: Any, target: Any, source: Any, index: Any, dtype: Any) -> Any:
    """Copies `LANES` numbers from `source[index]` on, as float32. A null `source` gives zeros."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        target, source, index, dtype = arguments
        for case in cases(b, b.select(cgutils.is_null(b, source), I64(-1), dtype), [-1, 0, 1, 2]):
            if case < 0:
                bits = WORDS(None)
            elif case == 0:
                bits = load(b, at(b, source, 4, index), WORDS)
            else:
                bits = b.zext(load(b, at(b, source, 2, index), vector(I16)), WORDS)
                bits = b.shl(bits, like(bits, 16)) if case == 1 else _from_half(b, bits)
            store(b, bits, target)

    return types.void(*[types.int64] * 4), emit
