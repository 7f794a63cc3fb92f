"""What an integer matmul does before and after its dot products, which sum codes exactly.

Each zero-point is split into its nearest code and the rest. The former comes off in whole numbers.
No code is nearer to the zero-point, so the two parts cannot cancel and lose digits.
"""

from typing import Any

import numpy as np

from ..panels import SPAN_BYTES, SPAN_WORDS, TERMS, MatmulArgs
from .memory import on_stack, pointer
from .scalars import read
from .target import LANES, inline
from .vectors import VECTOR_BYTES, widen


@inline
def _nearest(zero_point: float, lowest: int) -> float:
    return min(max(float(np.rint(zero_point)), float(lowest)), lowest + 255.0)


@inline
def count_copies(job: MatmulArgs) -> int:
    """The tokens, and a row of ones if a code that stands for 0 is not stored as 0."""
    return job.tokens + (job.x_zero_point != 0 or job.x_offset != 0)


@inline
def _terms(job: MatmulArgs, token: int, per_word: int) -> Any:
    """A token's scale, its zero-point's two parts, and the sum of its codes minus the first."""
    spans = -(-job.columns // (SPAN_WORDS * per_word)) * (job.tokens + 1)
    return pointer(job.spans + spans * SPAN_BYTES + token * 8 * TERMS, np.float64)


@inline
def copy_codes(job: MatmulArgs, token: int, per_word: int) -> None:
    """The token after the last is a row of ones, which gives the sums of the weight's rows."""
    length, copies = SPAN_WORDS * per_word, count_copies(job)
    offset, total, nans = np.float32(job.x_offset), np.int32(0), np.int32(0)
    for start in range(0, job.columns, length):
        target = job.spans + (start // length * copies + token) * SPAN_BYTES
        first = token * job.columns + start
        for i in range(min(length, job.columns - start)):
            code = (
                read(job.x, first + i, job.wide) - offset if token < job.tokens else np.float32(1)
            )
            whole = np.int32(code if code == code else np.float32(0))
            if per_word == 4:
                pointer(target, np.int8)[i] = whole
            else:
                pointer(target, np.int16)[i] = whole
            total, nans = np.int32(total + whole), np.int32(nans + (code != code))
    if token < job.tokens:
        terms, at = _terms(job, token, per_word), token * job.per_token
        zero_point = float(read(job.x_zero_point, at, job.wide)) if job.x_zero_point else 0.0
        nearest = _nearest(zero_point, job.x_offset - 128)
        # An integer cannot be NaN, so a NaN scale passes it on to the token's outputs.
        terms[0] = np.nan if nans else read(job.x_scale, at, job.wide_scale)
        terms[1], terms[2] = nearest - job.x_offset, zero_point - nearest
        terms[3] = total - job.columns * terms[1]


@inline
def scale_sums(
    job: MatmulArgs, top: int, first: int, tokens: int, totals: int, per_word: int
) -> None:
    """Turns the int32 sums into float32 outputs, in place and by way of float64."""
    scale_at, zero_point_at = on_stack(VECTOR_BYTES), on_stack(VECTOR_BYTES)
    widen(scale_at, job.scale, top, job.dtype)
    widen(zero_point_at, job.zero_point, top, job.dtype)
    scale, zero_point = pointer(scale_at, np.float32), pointer(zero_point_at, np.float32)
    row_sums = pointer(totals - VECTOR_BYTES, np.int32)
    for token in range(tokens):
        own, terms = totals + token * VECTOR_BYTES, _terms(job, first + token, per_word)
        x_scale, x_nearest, x_rest, x_sum = terms[0], terms[1], terms[2], terms[3]
        for lane in range(LANES):
            nearest = _nearest(zero_point[lane], -job.weight_offset)
            rest, stored = zero_point[lane] - nearest, nearest + job.weight_offset
            whole = pointer(own, np.int32)[lane] - x_nearest * row_sums[lane] - stored * x_sum
            row_sum = row_sums[lane] - job.columns * stored - job.columns * rest
            total = whole - rest * x_sum - x_rest * row_sum
            pointer(own, np.float32)[lane] = total * x_scale * scale[lane]
