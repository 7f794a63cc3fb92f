"""The matmul loops, one for each kind of dot product. A call does all of a layer's work.

Threads first share the copying of the input, and then the tiles of the output.
"""

from functools import cache

import numpy as np

from ..panels import COLUMNS_PER_WORD, FEW_TOKENS, SPAN_BYTES, SPAN_WORDS, MatmulArgs
from ..threads import HEADER, Loop
from . import amx
from .amx import AMX_TOKENS
from .integers import copy_codes, count_copies, scale_sums
from .memory import call, fetch_add, on_stack, pointer, read_record
from .scalars import read
from .target import LANES, compile_loop, inline
from .tiles import PANELS, TOKENS, TOTALS_BYTES, add_tile, store_tile, uses_amx
from .vectors import VECTOR_BYTES

_TILE_BYTES = PANELS * TOTALS_BYTES
# The work is split into this many chunks per thread, so that others make up for a slow thread.
_SHARES_PER_THREAD = 4


@inline
def _copy_values(job: MatmulArgs, token: int, per_word: int) -> None:
    length = SPAN_WORDS * per_word
    for start in range(0, job.columns, length):
        target = job.spans + (start // length * job.tokens + token) * SPAN_BYTES
        first, count = token * job.columns + start, min(length, job.columns - start)
        if per_word == 1:
            for i in range(count):
                pointer(target, np.float32)[i] = read(job.x, first + i, job.wide)
        else:
            # formats.py says why the columns are in this order.
            x, pairs = pointer(job.x + 2 * first, np.uint16), pointer(target, np.uint16)
            for eight in range(0, count, 8):
                for i in range(8):
                    pairs[eight + i] = x[eight + i // 2 + i % 2 * 4]


@cache
def matmul_loop(dot: str) -> Loop:
    per_word, is_integer = COLUMNS_PER_WORD[dot], dot.startswith("int")

    def multiply(address: int) -> None:
        record, threads = address + HEADER, pointer(address, np.int64)[0]
        job, totals = read_record(record, MatmulArgs), on_stack(_TILE_BYTES) + VECTOR_BYTES
        tokens_taken, tokens_done = pointer(address + 8, np.int64), pointer(address + 16, np.int64)
        tiles_taken = pointer(address + 24, np.int64)
        copies = count_copies(job)
        token = fetch_add(tokens_taken, 1)
        while token < copies:
            if is_integer:
                copy_codes(job, token, per_word)
            else:
                _copy_values(job, token, per_word)
            fetch_add(tokens_done, 1)
            token = fetch_add(tokens_taken, 1)
        # Each token that is not done yet is being copied by a running thread, so this is short.
        while fetch_add(tokens_done, 0) < copies:
            pass
        if uses_amx(job, per_word):
            amx.configure()
        # With few tokens, the input is small, and it is quicker to read the weight in order.
        most_panels = PANELS if job.tokens > AMX_TOKENS else 1
        height = LANES * max(min(most_panels, job.rows // LANES // threads), 1)
        bands = -(-job.rows // height)
        tiles = bands * -(-job.tokens // TOKENS)
        share = -(-tiles // (_SHARES_PER_THREAD * threads))
        taken = fetch_add(tiles_taken, share)
        while taken < tiles:
            for tile in range(taken, min(taken + share, tiles)):
                top, first = tile % bands * height, tile // bands * TOKENS
                bottom, tokens = min(top + height, job.rows), min(TOKENS, job.tokens - first)
                panels = -(-(bottom - top) // LANES)
                for panel in range(panels):
                    for i in range((tokens + 1) * LANES):
                        pointer(totals + panel * TOTALS_BYTES - VECTOR_BYTES, np.int32)[i] = 0
                if job.decode and job.tokens <= FEW_TOKENS:
                    call(job.decode, (record, top, 0, job.columns, totals, 0, per_word))
                else:
                    add_tile(record, (top, bottom), first, tokens, totals, per_word, dot)
                for panel in range(panels):
                    row, own = top + panel * LANES, totals + panel * TOTALS_BYTES
                    if is_integer:
                        scale_sums(job, row, first, tokens, own, per_word)
                    store_tile(job, row, first, tokens, own)
            taken = fetch_add(tiles_taken, share)
        if uses_amx(job, per_word):
            amx.release()

    return compile_loop(multiply, dot)
