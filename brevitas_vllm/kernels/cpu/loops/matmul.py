"""The matmul loops, one for each kind of dot product. A call does all of a layer's work.

Threads first share the copying of the input, and then the tiles. A tile is a panel and some tokens.
"""

from functools import cache

import numpy as np

from ..panels import COLUMNS_PER_WORD, FEW_TOKENS, SPAN_BYTES, SPAN_WORDS, MatmulArgs
from ..threads import HEADER, Loop
from .decode import SUM_WORDS
from .dots import add_products
from .integers import copy_codes, count_copies, scale_sums
from .memory import call, fetch_add, on_stack, pointer, read_record
from .scalars import read, to_bfloat16
from .target import LANES, WIDEST_BLOCK, compile_loop, inline
from .vectors import VECTOR_BYTES

# This many tokens share the decoding of a weight.
_TOKENS = 256
# The last vector is for the sums of the weight's rows.
_TOTALS_BYTES, _WEIGHTS_BYTES = (_TOKENS + 1) * VECTOR_BYTES, SPAN_WORDS * VECTOR_BYTES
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


@inline
def _add_tile(
    record: int, top: int, first: int, tokens: int, totals: int, per_word: int, dot: str
) -> None:
    """Adds the products of these tokens and a panel, whose weights stay in cache span by span."""
    job, buffer = read_record(record, MatmulArgs), on_stack(_WEIGHTS_BYTES)
    height, length = min(LANES, job.rows - top), SPAN_WORDS * per_word
    copies = count_copies(job)
    longest = SUM_WORDS[job.dtype] if job.decode else SPAN_WORDS
    for start in range(0, job.columns, length):
        stop = min(start + length, job.columns)
        weights, pitch = job.packed + top * job.columns + start * height, per_word * height
        if job.decode:
            call(job.decode, (record, top, start, stop, buffer, VECTOR_BYTES, per_word))
            weights, pitch = buffer, VECTOR_BYTES
        x = job.spans + (start // length * copies + first) * SPAN_BYTES
        words, done, block = (stop - start) // per_word, 0, WIDEST_BLOCK
        while done < tokens:
            while block > tokens - done:
                block >>= 1
            for word in range(0, words, longest):
                own = totals + done * VECTOR_BYTES, weights + word * pitch, pitch
                inputs = x + done * SPAN_BYTES + 4 * word, block, min(longest, words - word)
                add_products((*own, *inputs), dot)
            done += block


@inline
def _store_tile(job: MatmulArgs, top: int, first: int, tokens: int, totals: int) -> None:
    height, bias = min(LANES, job.rows - top), pointer(on_stack(VECTOR_BYTES), np.float32)
    for lane in range(height):
        bias[lane] = read(job.bias, top + lane, job.wide) if job.bias else np.float32(0)
    for token in range(tokens):
        own = pointer(totals + token * VECTOR_BYTES, np.float32)
        at = (first + token) * job.rows + top
        if job.wide:
            for lane in range(height):
                pointer(job.out, np.float32)[at + lane] = own[lane] + bias[lane]
        else:
            for lane in range(height):
                pointer(job.out, np.uint16)[at + lane] = to_bfloat16(own[lane] + bias[lane])


@cache
def matmul_loop(dot: str) -> Loop:
    per_word, is_integer = COLUMNS_PER_WORD[dot], dot.startswith("int")

    def multiply(address: int) -> None:
        record, threads = address + HEADER, pointer(address, np.int64)[0]
        job, totals = read_record(record, MatmulArgs), on_stack(_TOTALS_BYTES)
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
        panels = -(-job.rows // LANES)
        tiles = panels * -(-job.tokens // _TOKENS)
        share = -(-tiles // (_SHARES_PER_THREAD * threads))
        taken = fetch_add(tiles_taken, share)
        while taken < tiles:
            for tile in range(taken, min(taken + share, tiles)):
                top, first = tile % panels * LANES, tile // panels * _TOKENS
                tokens = min(_TOKENS, job.tokens - first)
                for i in range((tokens + 1) * LANES):
                    pointer(totals, np.int32)[i] = 0
                if job.decode and job.tokens <= FEW_TOKENS:
                    call(job.decode, (record, top, 0, job.columns, totals, 0, per_word))
                else:
                    # A second round multiplies the row of ones, if there is one.
                    for ones in range(1 + (copies > job.tokens)):
                        begin, count = (job.tokens, 1) if ones else (first, tokens)
                        own = totals + ones * tokens * VECTOR_BYTES
                        _add_tile(record, top, begin, count, own, per_word, dot)
                if is_integer:
                    scale_sums(job, top, first, tokens, totals, per_word)
                _store_tile(job, top, first, tokens, totals)
            taken = fetch_add(tiles_taken, share)

    return compile_loop(multiply, dot)
