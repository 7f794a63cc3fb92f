"""The loop of the fused activation quantizer."""

from functools import cache
from typing import Any

import numpy as np

from ..panels import QuantizeArgs
from ..threads import HEADER, Loop
from .memory import fetch_add, pointer, read_record
from .scalars import from_bfloat16, to_bfloat16
from .target import compile_loop, inline

_TABLE_BYTES = 2 << 16


@inline
def _quantized_scale(job: QuantizeArgs, token: int, bits: Any) -> Any:
    global_scale = from_bfloat16(pointer(job.global_scale, np.uint16)[token * job.global_pitch])
    scaled = to_bfloat16(from_bfloat16(bits) / global_scale)
    code = pointer(job.scales + _TABLE_BYTES, np.uint16)[scaled]
    value = to_bfloat16(from_bfloat16(code) * global_scale)
    return pointer(job.scales + 2 * _TABLE_BYTES, np.uint16)[value]


@inline
def _quantize_group(job: QuantizeArgs, token: int, start: int, count: int, own: int) -> None:
    first = token * job.columns + start
    x, codes = pointer(job.x + 2 * first, np.uint16), pointer(job.codes + 2 * first, np.uint16)
    scales, lookup = pointer(job.scale, np.uint16), pointer(job.lookup, np.uint16)
    if job.scales:
        # Without the sign, floats sort like their bit patterns, with NaN as the largest.
        peak = np.uint16(0)
        for i in range(count):
            peak = max(peak, np.uint16(x[i] & np.uint16(0x7FFF)))
        scales[own] = pointer(job.scales, np.uint16)[peak]
        if job.global_scale:
            scales[own] = _quantized_scale(job, token, scales[own])
    scale = from_bfloat16(scales[own])
    zero_point = from_bfloat16(pointer(job.zero_point, np.uint16)[own] if job.zero_point else 0)
    # Each step has its own loop, so that the lookup does not stop the others from being vectorized.
    for i in range(count):
        codes[i] = to_bfloat16(from_bfloat16(x[i]) / scale)
    for i in range(count if job.zero_point else 0):
        codes[i] = to_bfloat16(from_bfloat16(codes[i]) + zero_point)
    for i in range(count):
        codes[i] = lookup[codes[i]]
    values = pointer(job.values + 2 * first, np.uint16)
    for i in range(count if job.values else 0):
        centred = from_bfloat16(to_bfloat16(from_bfloat16(codes[i]) - zero_point))
        values[i] = to_bfloat16(centred * scale)


@cache
def quantize_loop() -> Loop:
    def quantize(address: int) -> None:
        taken, job = pointer(address + 8, np.int64), read_record(address + HEADER, QuantizeArgs)
        token = fetch_add(taken, 1)
        while token < job.tokens:
            start, own = 0, token * job.scale_pitch
            while start < job.columns:
                left = job.group_size - (job.skipped if start == 0 else 0)
                count = min(left, job.columns - start)
                _quantize_group(job, token, start, count, own)
                start, own = start + count, own + 1
            token = fetch_add(taken, 1)

    return compile_loop(quantize, "quantize")
