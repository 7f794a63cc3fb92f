"""The loop of an RMS norm in bfloat16, which rounds at the same steps as vLLM's own."""

from functools import cache

import numpy as np

from ..panels import NormArgs
from ..threads import HEADER, Loop
from .memory import pointer, read_record, reinterpret
from .scalars import from_bfloat16, read, to_bfloat16
from .target import compile_loop, in_any_order, inline


@inline
def _input(job: NormArgs, at: int) -> np.float32:
    x = read(job.x, at, 0)
    return np.float32(x + read(job.residual, at, 0) if job.residual else x)


@in_any_order
def _sum_of_squares(job: NormArgs, first: int) -> np.float32:
    total = np.float32(0)
    for i in range(job.columns):
        total += _input(job, first + i) * _input(job, first + i)
    return total


@cache
def rms_norm_loop() -> Loop:
    def normalize(address: int) -> None:
        job = read_record(address + HEADER, NormArgs)
        out, total = pointer(job.out, np.uint16), pointer(job.sum, np.uint16)
        for first in range(0, job.rows * job.columns, job.columns):
            mean = _sum_of_squares(job, first) / job.columns
            factor = np.float32(1 / np.sqrt(mean + reinterpret(job.eps, np.float64)))
            for i in range(job.columns):
                normalized = from_bfloat16(to_bfloat16(_input(job, first + i) * factor))
                out[first + i] = to_bfloat16(normalized * read(job.weight, i, 0))
            for i in range(job.columns if job.residual else 0):
                total[first + i] = to_bfloat16(_input(job, first + i))

    return compile_loop(normalize, "rms_norm")
