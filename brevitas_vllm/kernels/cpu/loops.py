"""The CPU kernels' outer loops, and their compilation. Importing this imports numba."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core.registry import cpu_target

from .memory import Decorator, address_of, fetch_add, pointer, read_record, reinterpret, zeros
from .panels import LANES, MatmulArgs, Narrowing, Quantization
from .threads import Loop
from .vectors import add_float_products, add_integer_products, store_weights, widen

# How many tokens go through all the weights together, so that their values stay in cache.
_TOKENS = 64
# Room for the totals of the largest block of tokens.
_TOTALS = 8 * LANES
# How many products one float32 partial sum takes, for each of `DTYPES`. The sums are short because
# the rounding errors of equal products add up instead of cancelling.
_FLOAT_SPANS = (32, 64, 64)
_ALL_TOTALS, _SPAN_WEIGHTS = _TOKENS * LANES, max(_FLOAT_SPANS) * LANES
_IN_REGISTERS = 2
# Int32 sums are this short because 255 * 255 * 2**15 < 2**31.
_INTEGER_SPAN = 1 << 15
# The work is split into this many chunks per thread, so that others make up for a slow thread.
_SHARES_PER_THREAD = 4

_inline: Decorator = numba.njit(inline="always", error_model="numpy")


@_inline
def _block(left: int, widest: int) -> int:
    while widest > left:
        widest >>= 1
    return widest


@_inline
def _from_bfloat16(bits: Any) -> Any:
    return reinterpret(np.uint32(np.uint32(bits) << np.uint32(16)), np.float32)


@_inline
def _to_bfloat16(value: Any) -> Any:
    """The bits of the nearest bfloat16, with ties rounded to even."""
    bits = reinterpret(np.float32(value), np.uint32)
    nearest = np.uint32(bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1)))
    return np.uint16(nearest >> np.uint32(16)) if value == value else np.uint16(0x7FFF)


@_inline
def _nearest_code(zero_point: float, lowest: int, highest: int) -> float:
    """The code that is nearest to the zero-point.

    The loops subtract this integer exactly, and apply the rest of the zero-point separately. No
    code is nearer to the zero-point, so the two parts cannot cancel and lose digits.
    """
    return min(max(float(np.rint(zero_point)), float(lowest)), float(highest))


@_inline
def _source(job: MatmulArgs, top: int, height: int, start: int, stop: int, bits: int) -> Any:
    packed = job.packed + ((top * job.columns + start * height) * bits >> 3)
    return packed, height, stop - start, job.mantissa_bits, job.exponent_bias


@_inline
def _float_tile(
    job: MatmulArgs,
    top: int,
    first: int,
    last: int,
    bits: int,
    widest: int,
    variant: str,
    decoded: str,
) -> None:
    """Multiplies tokens `first` to `last` by one panel, a span of columns at a time.

    For one or two tokens, the weights are decoded in registers. For more, each span is decoded once
    into a buffer that stays in cache, and all the tokens read it from there.
    """
    height, out = min(LANES, job.rows - top), pointer(job.out, np.float32)
    scale, zero_point = zeros(LANES, np.float32), zeros(LANES, np.float32)
    totals, span = zeros(_ALL_TOTALS, np.float32), zeros(_SPAN_WEIGHTS, np.float32)
    ones, tokens = zeros(LANES, np.float32), last - first
    for lane in range(LANES):
        ones[lane] = 1
    start, group_stop, group_at = 0, -job.skipped, top * job.groups
    length = _FLOAT_SPANS[job.dtype] * (2 if tokens == 1 else 1)  # A lone token has two sums.
    while start < job.columns:
        if start >= group_stop:
            widen(scale, job.scale, group_at, job.dtype)
            widen(zero_point, job.zero_point, group_at, job.dtype)
            group_stop += job.group_size
            group_at += height
        stop = min(start + length, group_stop, job.columns)
        source = _source(job, top, height, start, stop, bits)
        x, pitch = job.x + 4 * (first * job.columns + start), 4 * job.columns
        if tokens <= _IN_REGISTERS:
            add_float_products(totals, scale, zero_point, source, (x, pitch, tokens), variant)
        else:
            store_weights(address_of(span), 4 * LANES, ones, zero_point, source, variant)
            source, done = (address_of(span), LANES, stop - start, 0, 0), 0
            while done < tokens:
                block = _block(tokens - done, widest)
                own = pointer(address_of(totals) + 4 * LANES * done, np.float32)
                inputs = x + done * pitch, pitch, block
                add_float_products(own, scale, zero_point, source, inputs, decoded)
                done += block
        start = stop
    for token in range(tokens):
        for lane in range(height):
            out[(first + token) * job.rows + top + lane] = totals[token * LANES + lane]


@_inline
def _decode_panel(job: MatmulArgs, top: int, bits: int, variant: str) -> None:
    height = min(LANES, job.rows - top)
    scale, zero_point = zeros(LANES, np.float32), zeros(LANES, np.float32)
    for group in range(job.groups):
        start = max(group * job.group_size - job.skipped, 0)
        stop = min((group + 1) * job.group_size - job.skipped, job.columns)
        widen(scale, job.scale, top * job.groups + group * height, job.dtype)
        widen(zero_point, job.zero_point, top * job.groups + group * height, job.dtype)
        target, source = (
            job.out + 4 * (start * job.pitch + top),
            _source(job, top, height, start, stop, bits),
        )
        store_weights(target, 4 * job.pitch, scale, zero_point, source, variant)


@_inline
def _integer_sums(
    job: MatmulArgs, top: int, height: int, token: int, block: int, variant: str
) -> Any:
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
    job: MatmulArgs, top: int, token: int, last: int, lowest: int, widest: int, variant: str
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


def has(feature: str) -> bool:
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def _widest_block() -> int:
    """The most tokens whose sums fit in registers, and so can share the reading of a weight."""
    return 8 if has("avx512f") else 4


@cache
def matmul(kind: str, bits: int, integer: bool) -> Loop:
    """The matmul loop for a weight format. It takes int16 codes if `integer`, else float32."""
    widest, lowest = _widest_block(), -128 if kind == "int" else 0
    variant, decoded = (
        f"{kind}_{bits}_{widest if integer else _IN_REGISTERS}",
        f"decoded_32_{widest}",
    )

    def multiply(address: int) -> None:
        taken, job = pointer(address, np.int64), read_record(address + 16, MatmulArgs)
        panels = -(-job.rows // LANES)
        tiles = panels * max(-(-job.tokens // _TOKENS), 1)
        share = -(-tiles // (_SHARES_PER_THREAD * taken[1]))
        first = fetch_add(taken, share)
        while first < tiles:
            for tile in range(first, min(first + share, tiles)):
                top, token = tile % panels * LANES, tile // panels * _TOKENS
                last = min(token + _TOKENS, job.tokens)
                if integer:
                    _integer_tile(job, top, token, last, lowest, widest, variant)
                elif job.tokens == 0:
                    _decode_panel(job, top, bits, variant)
                else:
                    _float_tile(job, top, token, last, bits, widest, variant, decoded)
            first = fetch_add(taken, share)

    return _compile(multiply, f"{'integer' if integer else 'float'}_{variant}_{widest}")


@cache
def narrowing() -> Loop:
    """The loop that does a `Narrowing`, on one thread."""

    def narrow(address: int) -> None:
        job = read_record(address + 16, Narrowing)
        wide, short = pointer(job.codes, np.float32), pointer(job.codes, np.uint16)
        narrowed = pointer(job.narrowed, np.int16)
        terms = pointer(job.terms, np.float64)
        for token in range(job.tokens):
            at = token * job.per_token
            zero_point = pointer(job.zero_point, np.float32)[at] if job.zero_point else 0.0
            nearest = _nearest_code(zero_point, job.lowest, job.highest)
            offset, total, nans = np.float32(nearest), 0, 0
            for i in range(token * job.columns, (token + 1) * job.columns):
                code = (wide[i] if job.wide else _from_bfloat16(short[i])) - offset
                whole = np.int32(code if code == code else np.float32(0))
                narrowed[i] = whole
                total += int(whole)
                nans += code != code
            # An int16 cannot be NaN, so a NaN scale passes it on to the token's outputs.
            terms[3 * token] = np.nan if nans else pointer(job.scale, np.float32)[at]
            terms[3 * token + 1] = zero_point - nearest
            terms[3 * token + 2] = total
        for i in range(job.tokens * job.columns, (job.tokens + 1) * job.columns):
            narrowed[i] = 1

    return _compile(narrow, "narrow")


@_inline
def _quantize_group(job: Quantization, first: int, count: int, own: int) -> None:
    x, codes = pointer(job.x + 2 * first, np.uint16), pointer(job.codes + 2 * first, np.uint16)
    scales, lookup = pointer(job.scale, np.uint16), pointer(job.lookup, np.uint16)
    if job.scales:
        # Without the sign, floats sort like their bit patterns, with NaN as the largest.
        peak = np.uint16(0)
        for i in range(count):
            peak = max(peak, np.uint16(x[i] & np.uint16(0x7FFF)))
        scales[own] = pointer(job.scales, np.uint16)[peak]
    scale = _from_bfloat16(scales[own])
    zero_point = _from_bfloat16(pointer(job.zero_point, np.uint16)[own] if job.zero_point else 0)
    # Each step has its own loop, so that the lookup does not stop the others from being vectorized.
    for i in range(count):
        codes[i] = _to_bfloat16(_from_bfloat16(x[i]) / scale)
    for i in range(count if job.zero_point else 0):
        codes[i] = _to_bfloat16(_from_bfloat16(codes[i]) + zero_point)
    for i in range(count):
        codes[i] = lookup[codes[i]]
    values = pointer(job.values + 2 * first, np.uint16)
    for i in range(count if job.values else 0):
        centred = _from_bfloat16(_to_bfloat16(_from_bfloat16(codes[i]) - zero_point))
        values[i] = _to_bfloat16(centred * scale)


@cache
def quantization() -> Loop:
    """The loop that does a `Quantization`."""

    def quantize(address: int) -> None:
        taken, job = pointer(address, np.int64), read_record(address + 16, Quantization)
        token = fetch_add(taken, 1)
        while token < job.tokens:
            start, own = 0, token * job.scale_pitch
            while start < job.columns:
                left = job.group_size - (job.skipped if start == 0 else 0)
                count = min(left, job.columns - start)
                _quantize_group(job, token * job.columns + start, count, own)
                start, own = start + count, own + 1
            token = fetch_add(taken, 1)

    return _compile(quantize, "quantize")
