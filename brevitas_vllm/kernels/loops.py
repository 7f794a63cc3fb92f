"""The CPU kernels' outer loops, and their compilation. Importing this imports numba."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core.registry import cpu_target

from .memory import Decorator, fetch_add, pointer, read_record, zeros
from .panels import LANES, Job, Narrowing
from .threads import Loop
from .vectors import add_float_products, add_integer_products, widen

# Tokens that pass over all the weights together, so that their values stay in cache.
_TOKENS = 64
# Room for the totals of the largest block of tokens.
_TOTALS = 8 * LANES
# Terms in a float32 sum, for each of `DTYPES`: few, as roundings of equal products do not cancel.
_FLOAT_SPANS = (32, 64, 64)
# Int32 sums are this short because 255 * 255 * 2**15 < 2**31.
_INTEGER_SPAN = 1 << 15
# Several, so that the others make up for a thread that falls behind.
_SHARES_PER_THREAD = 4

_inline: Decorator = numba.njit(inline="always", error_model="numpy")


@_inline
def _block(left: int, widest: int) -> int:
    while widest > left:
        widest >>= 1
    return widest


@_inline
def _nearest_code(zero_point: float, lowest: int, highest: int) -> float:
    """No code is nearer. So splitting it off cancels no digits, however the codes lie."""
    return min(max(float(np.rint(zero_point)), float(lowest)), float(highest))


@_inline
def _float_tile(
    job: Job, top: int, token: int, last: int, bits: int, widest: int, variant: str
) -> None:
    height, out = min(LANES, job.rows - top), pointer(job.out, np.float32)
    scale, zero_point = zeros(LANES, np.float32), zeros(LANES, np.float32)
    while token < last:
        block, totals = _block(last - token, widest), zeros(_TOTALS, np.float32)
        start, group_stop, group_at = 0, -job.skipped, top * job.groups
        length = _FLOAT_SPANS[job.dtype] * (2 if block == 1 else 1)  # A lone token has two sums.
        while start < job.columns:
            if start >= group_stop:
                widen(scale, job.scale, group_at, job.dtype)
                widen(zero_point, job.zero_point, group_at, job.dtype)
                group_stop += job.group_size
                group_at += height
            stop = min(start + length, group_stop, job.columns)
            packed = job.packed + ((top * job.columns + start * height) * bits >> 3)
            x = job.x + 4 * (token * job.columns + start)
            span = (packed, height, x, 4 * job.columns, block, stop - start)
            add_float_products(totals, scale, zero_point, span, variant)
            start = stop
        for i in range(block):
            for lane in range(height):
                out[(token + i) * job.rows + top + lane] = totals[i * LANES + lane]
        token += block


@_inline
def _integer_sums(job: Job, top: int, height: int, token: int, block: int, variant: str) -> Any:
    totals, start = zeros(_TOTALS, np.float64), 0
    while start < job.columns:
        packed = job.packed + top * job.columns + start * height
        x = job.x + 2 * (token * job.columns + start)
        span = (packed, height, x, 2 * job.columns, block, min(_INTEGER_SPAN, job.columns - start))
        add_integer_products(totals, span, variant)
        start += _INTEGER_SPAN
    return totals


@_inline
def _integer_tile(
    job: Job, top: int, token: int, last: int, lowest: int, widest: int, variant: str
) -> None:
    height, out = min(LANES, job.rows - top), pointer(job.out, np.float32)
    terms = pointer(job.terms, np.float64)
    scale, zero_point = zeros(LANES, np.float32), zeros(LANES, np.float32)
    widen(scale, job.scale, top, job.dtype)
    widen(zero_point, job.zero_point, top, job.dtype)
    nearest, row_sums = zeros(LANES, np.float64), zeros(LANES, np.float64)
    for lane in range(LANES):
        nearest[lane] = _nearest_code(zero_point[lane], lowest, lowest + 255)
    fractional = False
    for i in range(token, last):
        fractional |= terms[3 * i + 1] != 0
    if fractional:
        sums = _integer_sums(job, top, height, job.tokens, 1, variant)
        for lane in range(LANES):
            whole = sums[lane] - job.columns * nearest[lane]
            row_sums[lane] = whole - job.columns * (zero_point[lane] - nearest[lane])
    while token < last:
        block = _block(last - token, widest)
        totals = _integer_sums(job, top, height, token, block, variant)
        for i in range(block):
            at = token + i
            x_scale, x_rest, x_sum = terms[3 * at], terms[3 * at + 1], terms[3 * at + 2]
            for lane in range(height):
                whole = totals[i * LANES + lane] - nearest[lane] * x_sum
                total = whole - (zero_point[lane] - nearest[lane]) * x_sum - x_rest * row_sums[lane]
                out[at * job.rows + top + lane] = total * x_scale * scale[lane]
        token += block


def _compile(function: Callable[[int], None], name: str) -> Loop:
    # Numba names its cache files after the function, and watches only this file for changes. One
    # name for each variant also keeps workers that compile at once from mixing up their files.
    parts = ("memory.py", "panels.py", "vectors.py")
    sources = b"".join(Path(__file__).with_name(part).read_bytes() for part in parts)
    function.__qualname__ = f"{name}_{hashlib.sha256(sources).hexdigest()[:8]}"
    try:
        loop = numba.cfunc("void(int64)", cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):
        # There is nowhere to write the cache.
        loop = numba.cfunc("void(int64)", error_model="numpy")(function)
    return cast(Loop, loop)


def _widest_block() -> int:
    """The most tokens whose sums fit in registers, and so can share the decoding of a weight."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return 8 if "+avx512f" in features else 4


@cache
def matmul(bits: int, signed: bool, integer: bool) -> Loop:
    """The loop that does a `Job` on such weights, with int16 codes or else float32 values."""
    widest, lowest = _widest_block(), -128 if signed else 0
    variant = f"{'' if signed else 'u'}int{bits}_{widest}"

    def multiply(address: int) -> None:
        taken, job = pointer(address, np.int64), read_record(address + 16, Job)
        panels = -(-job.rows // LANES)
        tiles = panels * -(-job.tokens // _TOKENS)
        share = -(-tiles // (_SHARES_PER_THREAD * taken[1]))
        first = fetch_add(taken, share)
        while first < tiles:
            for tile in range(first, min(first + share, tiles)):
                top, token = tile % panels * LANES, tile // panels * _TOKENS
                last = min(token + _TOKENS, job.tokens)
                if integer:
                    _integer_tile(job, top, token, last, lowest, widest, variant)
                else:
                    _float_tile(job, top, token, last, bits, widest, variant)
            first = fetch_add(taken, share)

    return _compile(multiply, f"{'integer' if integer else 'float'}_{variant}")


@cache
def narrowing() -> Loop:
    """The loop that does a `Narrowing`, on one thread."""

    def narrow(address: int) -> None:
        job = read_record(address + 16, Narrowing)
        codes, narrowed = pointer(job.codes, np.float32), pointer(job.narrowed, np.int16)
        terms = pointer(job.terms, np.float64)
        for token in range(job.tokens):
            at = token * job.per_token
            zero_point = pointer(job.zero_point, np.float32)[at] if job.zero_point else 0.0
            nearest = _nearest_code(zero_point, job.lowest, job.highest)
            offset, total, nans = np.float32(nearest), 0, 0
            for i in range(token * job.columns, (token + 1) * job.columns):
                code = codes[i] - offset
                whole = np.int32(code if code == code else np.float32(0))
                narrowed[i] = whole
                total += int(whole)
                nans += code != code
            # No integer stands for NaN, so the scale carries it to the token's outputs.
            terms[3 * token] = np.nan if nans else pointer(job.scale, np.float32)[at]
            terms[3 * token + 1] = zero_point - nearest
            terms[3 * token + 2] = total
        for i in range(job.tokens * job.columns, (job.tokens + 1) * job.columns):
            narrowed[i] = 1

    return _compile(narrow, "narrow")
