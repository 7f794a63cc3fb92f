"""Sums and stores a tile of the output: some tokens and one panel, or with AMX several panels."""

import numpy as np

from ..panels import AMX_ROWS, FEW_TOKENS, SPAN_BYTES, SPAN_WORDS, MatmulArgs
from . import amx
from .amx import AMX_TOKENS
from .decode import SUM_WORDS
from .dots import add_products
from .integers import count_copies
from .memory import call, on_stack, pointer, read_record
from .scalars import read, to_bfloat16
from .target import HAS_AMX, LANES, WIDEST_BLOCK, inline
from .vectors import CACHE_LINE, VECTOR_BYTES

# This many tokens share the decoding of a weight.
TOKENS = 256
# AMX outruns the level 3 cache, so this many panels share a span of the input while in level 2.
PANELS = 8 if HAS_AMX else 1
# A panel's totals follow one vector that is for the sums of the weight's rows.
TOTALS_BYTES = (TOKENS + 1) * VECTOR_BYTES
_WEIGHTS_BYTES = SPAN_WORDS * VECTOR_BYTES
# The arguments of `add_products`, for any number of tokens.
_Span = tuple[int, int, int, int, int, int]


@inline
def uses_amx(job: MatmulArgs, per_word: int) -> bool:
    return HAS_AMX and per_word > 1 and job.tokens > FEW_TOKENS


@inline
def _packed_at(job: MatmulArgs, top: int, start: int) -> int:
    return job.packed + ((top * job.columns + start * min(LANES, job.rows - top)) * job.bits >> 3)


@inline
def _add_by_vectors(span: _Span, longest: int, dot: str) -> None:
    totals, weights, pitch, x, tokens, words = span
    done, block = 0, WIDEST_BLOCK
    while done < tokens:
        while block > tokens - done:
            block >>= 1
        for word in range(0, words, longest):
            own = totals + done * VECTOR_BYTES, weights + word * pitch, pitch
            inputs = x + done * SPAN_BYTES + 4 * word, block, min(longest, words - word)
            add_products((*own, *inputs), dot)
        done += block


@inline
def _add_by_amx(span: _Span, ahead: int, size: int, dot: str) -> None:
    """Meanwhile, it prefetches `size` bytes from the address `ahead` on."""
    totals, weights, pitch, x, tokens, words = span
    steps = words // AMX_ROWS
    lines = -(-size // (CACHE_LINE * steps * -(-tokens // AMX_TOKENS)))
    for done in range(0, tokens, AMX_TOKENS):
        own = totals + done * VECTOR_BYTES, weights, pitch, x + done * SPAN_BYTES
        block = AMX_ROWS << (tokens - done > AMX_ROWS)
        amx.add_matrix_products((*own, block, words), ahead, lines, dot)
        ahead += steps * lines * CACHE_LINE


@inline
def add_tile(
    record: int,
    rows: tuple[int, int],
    first: int,
    tokens: int,
    totals: int,
    per_word: int,
    dot: str,
) -> None:
    """Adds the products of these tokens and rows. Each span of a panel stays in cache meanwhile."""
    job, buffer = read_record(record, MatmulArgs), on_stack(_WEIGHTS_BYTES)
    length, copies = SPAN_WORDS * per_word, count_copies(job)
    longest = SUM_WORDS[job.dtype] if job.decode else SPAN_WORDS
    for start in range(0, job.columns, length):
        stop = min(start + length, job.columns)
        x = job.spans + start // length * copies * SPAN_BYTES
        words = (stop - start) // per_word
        for top in range(rows[0], rows[1], LANES):
            own = totals + (top - rows[0]) // LANES * TOTALS_BYTES
            weights, pitch = _packed_at(job, top, start), per_word * min(LANES, job.rows - top)
            if job.decode:
                call(job.decode, (record, top, start, stop, buffer, VECTOR_BYTES, per_word))
                weights, pitch = buffer, VECTOR_BYTES
            span = own, weights, pitch, x + first * SPAN_BYTES, tokens, words
            by_amx = uses_amx(job, per_word) and words % AMX_ROWS == 0
            if by_amx:
                following = (top + LANES, start) if top + LANES < rows[1] else (rows[0], stop)
                # With few tokens, the decode loop has more time for its own prefetches.
                size = 0 if job.decode and tokens <= AMX_TOKENS else length * LANES * job.bits >> 3
                _add_by_amx(span, _packed_at(job, following[0], following[1]), size, dot)
            # The row of ones never goes to AMX. One call site serves both, since each is inlined.
            ones = own - VECTOR_BYTES, weights, pitch, x + job.tokens * SPAN_BYTES, 1, words
            for part in range(int(by_amx), 1 + (copies > job.tokens)):
                _add_by_vectors(ones if part else span, longest, dot)


@inline
def store_tile(job: MatmulArgs, top: int, first: int, tokens: int, totals: int) -> None:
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
