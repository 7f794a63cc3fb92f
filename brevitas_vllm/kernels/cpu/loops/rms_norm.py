"""The loop of an RMS norm in bfloat16, which rounds at the same steps as vLLM's own."""

from functools import cache

import numpy as np

from ..panels import ROW_STEP, NormArgs
from ..threads import HEADER, Loop
from .memory import on_stack, pointer, read_record, reinterpret
from .scalars import from_bfloat16, read, to_bfloat16
from .target import compile_loop, inline

_SUMS_BYTES = 4 * ROW_STEP


@inline
def _input(job: NormArgs, at: int) -> np.float32:
    x = read(job.x, at, 0)
    return np.float32(x + read(job.residual, at, 0) if job.residual else x)


@cache
def rms_norm_loop() -> Loop:
    def normalize(address: int) -> None:
        job = read_record(address + HEADER, NormArgs)
        sums, out = pointer(on_stack(_SUMS_BYTES), np.float32), pointer(job.out, np.uint16)
        for first in range(0, job.rows * job.columns, job.columns):
            # Each of these sums is one lane of a vector.
            for lane in range(ROW_STEP):
                sums[lane] = 0
            for start in range(first, first + job.columns, ROW_STEP):
                for lane in range(ROW_STEP):
                    sums[lane] += _input(job, start + lane) * _input(job, start + lane)
            total = 0.0
            for lane in range(ROW_STEP):
                total += sums[lane]
            factor = np.float32(1 / np.sqrt(total / job.columns + reinterpret(job.eps, np.float64)))
            for i in range(job.columns):
                normalized = from_bfloat16(to_bfloat16(_input(job, first + i) * factor))
                out[first + i] = to_bfloat16(normalized * read(job.weight, i, 0))
            for i in range(first, first + job.columns if job.residual else 0):
                pointer(job.sum, np.uint16)[i] = to_bfloat16(_input(job, i))

    return compile_loop(normalize, "rms_norm")
