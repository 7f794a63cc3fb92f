"""The loop of a linear layer in bfloat16."""

from functools import cache

import numpy as np

from ..panels import FloatLinearArgs
from ..threads import HEADER, Loop
from .memory import fetch_add, on_stack, pointer, read_record
from .rows import BLOCK, store_dots
from .scalars import read, to_bfloat16
from .target import compile_loop

# A thread takes this many rows at a time. They stay in its cache while it goes through the tokens.
_ROWS = 32
_SUMS_BYTES = 4 * BLOCK * _ROWS


@cache
def float_linear_loop() -> Loop:
    def multiply(address: int) -> None:
        taken, job = pointer(address + 8, np.int64), read_record(address + HEADER, FloatLinearArgs)
        sums = on_stack(_SUMS_BYTES)
        top = fetch_add(taken, _ROWS)
        while top < job.rows:
            height = min(_ROWS, job.rows - top)
            for first in range(0, job.tokens, BLOCK):
                x, tokens = job.x + 4 * first * job.columns, min(BLOCK, job.tokens - first)
                for row in range(height):
                    weights = job.weight + 2 * (top + row) * job.columns
                    store_dots((sums + 4 * row, 4 * _ROWS, weights, x, tokens, job.columns))
                for token in range(tokens):
                    out = pointer(job.out + 2 * ((first + token) * job.rows + top), np.uint16)
                    for row in range(height):
                        bias = read(job.bias, top + row, 0) if job.bias else np.float32(0)
                        out[row] = to_bfloat16(read(sums, token * _ROWS + row, 1) + bias)
            top = fetch_add(taken, _ROWS)

    return compile_loop(multiply, "float_linear")
