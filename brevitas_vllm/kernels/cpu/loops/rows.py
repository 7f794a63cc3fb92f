"""Inner loops over rows of bfloat16 that lie as torch stores them, and so need no second copy."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..panels import ROW_STEP
from . import vectors as v
from .memory import intrinsic
from .vectors import I16, I32, I64

# This many vectors of float32 share each conversion of a row.
BLOCK = 4
_FLOATS = v.vector(ir.FloatType(), ROW_STEP)


def _passes(b: Any, columns: Any) -> Iterator[list[Any]]:
    """Emits a loop over the columns, two steps at a time, and then any last step.

    The caller loops over this, gets the first column of each step, and emits the code for them.
    """
    with cgutils.for_range(b, b.udiv(columns, I64(2 * ROW_STEP))) as loop:
        first = b.mul(loop.index, I64(2 * ROW_STEP))
        yield [first, b.add(first, I64(ROW_STEP))]
    with b.if_then(cgutils.is_not_null(b, b.and_(columns, I64(ROW_STEP)))):
        yield [b.sub(columns, I64(ROW_STEP))]


def _widened(b: Any, address: Any) -> Any:
    bits = b.zext(v.load(b, address, v.vector(I16, ROW_STEP)), v.vector(I32, ROW_STEP))
    return b.bitcast(b.shl(bits, v.like(bits, 16)), _FLOATS)


def _add_product(b: Any, slot: Any, left: Any, right: Any) -> None:
    b.store(v.call(b, f"llvm.fmuladd.v{ROW_STEP}f32", _FLOATS, left, right, b.load(slot)), slot)


def _total(b: Any, sums: Any) -> Any:
    while (half := sums.type.count // 2) > 0:
        sums = b.fadd(*(v.pick(b, sums, range(first, first + half)) for first in (0, half)))
    return sums


def _repeated(b: Any, address: Any) -> Any:
    return v.pick(b, v.load(b, address, v.vector(ir.FloatType(), 1)), [0] * ROW_STEP)


@intrinsic
def store_dots(typing: Any, fields: Any) -> Any:
    """`out[i] = sum(row[column] * x[i, column])`, for up to `BLOCK` vectors of float32 in `x`.

    `fields` is (out, bytes from one output to the next, row, x, vectors, columns).
    """

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        out, pitch, row, x, vectors, columns = cgutils.unpack_tuple(b, arguments[0])
        for count in v.cases(b, vectors, range(1, BLOCK + 1)):
            # One or two vectors alternate between two sums each, to hide an addition's latency.
            chains = range(1 + (count <= 2))
            slots = [
                [cgutils.alloca_once_value(b, _FLOATS(None)) for _ in chains] for _ in range(count)
            ]
            for steps in _passes(b, columns):
                v.prefetch(b, v.at(b, row, 2, steps[0]))
                for chain, column in enumerate(steps):
                    weights, first = _widened(b, v.at(b, row, 2, column)), v.at(b, x, 4, column)
                    for index, own in enumerate(slots):
                        values = v.load(b, v.at(b, first, 4 * index, columns), _FLOATS)
                        _add_product(b, own[chain % len(own)], weights, values)
            for index, own in enumerate(slots):
                sums = b.fadd(*map(b.load, own)) if len(own) == 2 else b.load(own[0])
                v.store(b, _total(b, sums), v.at(b, out, index, pitch))

    return types.void(types.UniTuple(types.int64, 6)), emit


@intrinsic
def add_weighted_rows(typing: Any, fields: Any) -> Any:
    """`totals[column] += sum(weights[i] * rows[i, column])`, where only the rows are bfloat16.

    `fields` is (totals, weights, rows, bytes from one row to the next, number of rows, columns).
    """

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        totals, weights, rows, pitch, count, columns = cgutils.unpack_tuple(b, arguments[0])
        for steps in _passes(b, columns):
            slots = [cgutils.alloca_once_value(b, _FLOATS(None)) for _ in steps]
            with cgutils.for_range(b, count) as row:
                weight = _repeated(b, v.at(b, weights, 4, row.index))
                first = b.add(rows, b.mul(row.index, pitch))
                for column, slot in zip(steps, slots, strict=True):
                    _add_product(b, slot, weight, _widened(b, v.at(b, first, 2, column)))
            for column, slot in zip(steps, slots, strict=True):
                own = v.at(b, totals, 4, column)
                v.store(b, b.fadd(v.load(b, own, _FLOATS), b.load(slot)), own)

    return types.void(types.UniTuple(types.int64, 6)), emit
