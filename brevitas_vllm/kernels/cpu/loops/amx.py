"""The inner loop for Intel's AMX, which multiplies matrices of 16 rows of 64 bytes.

The operands are laid out as for dots.py. Registers 0 to 3 hold the sums of two blocks of tokens
with the two halves of a panel, 4 and 5 hold the blocks' inputs, and 6 and 7 the halves' weights.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..panels import AMX_ROWS, SPAN_BYTES
from . import vectors as v
from .memory import intrinsic
from .target import HAS_AMX
from .vectors import CACHE_LINE, I8, I64, VECTOR_BYTES

AMX_TOKENS = 2 * AMX_ROWS
_ROW_BYTES = 4 * AMX_ROWS
_INPUTS, _WEIGHTS = 4, 6
# The palette, and then each register's bytes in a row, as 16 bits, and its rows.
_SHAPES = [1, *[0] * 15, *[_ROW_BYTES, 0] * 8, *[0] * 16, *[AMX_ROWS] * 8, *[0] * 8]
_PRODUCTS = {"bfloat16": "tdpbf16ps", "int8": "tdpbsud"}


def _emit(b: Any, name: str, *operands: Any) -> None:
    v.call(b, f"llvm.x86.{name}", ir.VoidType(), *operands)


def _move(b: Any, name: str, register: int, address: Any, pitch: Any) -> None:
    _emit(b, name, I8(register), b.inttoptr(address, I8.as_pointer()), pitch)


@intrinsic
def configure(typing: Any) -> Any:
    """Other code on this thread, such as torch's, may have given the registers other shapes."""

    def emit(context: Any, b: Any, *_: Any) -> None:
        shapes = cgutils.alloca_once_value(b, v.vector(I8, len(_SHAPES))(_SHAPES))
        _emit(b, "ldtilecfg", b.bitcast(shapes, I8.as_pointer()))

    return types.void(), emit


@intrinsic
def release(typing: Any) -> Any:
    """The operating system then need not save the registers when it switches threads."""
    return types.void(), lambda context, b, *_: _emit(b, "tilerelease")


@intrinsic
def add_matrix_products(typing: Any, block: Any, ahead: Any, lines: Any, name: Any) -> Any:
    """As `add_products`, for 16 or 32 tokens and a multiple of 16 words.

    For every 16 words, it also prefetches `lines` more cache lines, from the address `ahead` on.
    """

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        totals, weights, pitch, x, tokens, words = cgutils.unpack_tuple(b, arguments[0])
        ahead, lines = arguments[1:3]
        if not HAS_AMX or name.literal_value not in _PRODUCTS:
            return
        for count in v.cases(b, tokens, [AMX_ROWS, AMX_TOKENS]):
            firsts = range(0, count, AMX_ROWS)
            sums = [v.at(b, totals, t * VECTOR_BYTES + h) for t in firsts for h in (0, _ROW_BYTES)]
            for register, address in enumerate(sums):
                _move(b, "tileloadd64", register, address, I64(VECTOR_BYTES))
            with cgutils.for_range(b, b.udiv(words, I64(AMX_ROWS))) as loop:
                own_weights = v.at(b, weights, AMX_ROWS, b.mul(loop.index, pitch))
                own_x = v.at(b, x, _ROW_BYTES, loop.index)
                for register in range(len(sums)):
                    part, half = divmod(register, 2)
                    if not half:
                        address = v.at(b, own_x, firsts[part] * SPAN_BYTES)
                        _move(b, "tileloaddt164", _INPUTS + part, address, I64(SPAN_BYTES))
                    if not part:
                        address = v.at(b, own_weights, half * _ROW_BYTES)
                        _move(b, "tileloadd64", _WEIGHTS + half, address, pitch)
                    registers = map(I8, (register, _INPUTS + part, _WEIGHTS + half))
                    _emit(b, _PRODUCTS[name.literal_value], *registers)
                first = v.at(b, ahead, CACHE_LINE, b.mul(loop.index, lines))
                with cgutils.for_range(b, lines) as line:
                    v.prefetch(b, v.at(b, first, CACHE_LINE, line.index), 0, level=2)
            for register, address in enumerate(sums):
                _move(b, "tilestored64", register, address, I64(VECTOR_BYTES))

    return types.void(types.UniTuple(types.int64, 6), types.int64, types.int64, name), emit
