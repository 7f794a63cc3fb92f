"""The loop over a panel's groups. It is all that is compiled anew for each format of weights."""

from functools import cache

import numpy as np

from ..panels import FEW_TOKENS, SPAN_BYTES, SPAN_WORDS, MatmulArgs
from ..threads import HEADER, Loop
from .formats import add_decoded_products, store_weights
from .memory import call, fetch_add, on_stack, pointer, read_record
from .target import LANES, compile_loop
from .vectors import VECTOR_BYTES, widen

# How many words one float32 partial sum takes, for each of `DTYPES`. A float32 model needs short
# sums, because the rounding errors of equal products add up instead of cancelling.
SUM_WORDS = 32, SPAN_WORDS, SPAN_WORDS


@cache
def decode_loop(kind: str, bits: int) -> Loop:
    """For `FEW_TOKENS`, it adds to the totals at `target`. Otherwise it stores weights there."""
    name = f"{kind}_{bits}"

    def decode(
        record: int, top: int, begin: int, end: int, target: int, pitch: int, per_word: int
    ) -> None:
        job = read_record(record, MatmulArgs)
        height, multiplies = min(LANES, job.rows - top), 0 < job.tokens <= FEW_TOKENS
        scale, zero_point = on_stack(VECTOR_BYTES), on_stack(VECTOR_BYTES)
        group, start = (begin + job.skipped) // job.group_size, begin
        group_stop = (group + 1) * job.group_size - job.skipped
        longest = SUM_WORDS[job.dtype] * per_word
        while start < end:
            widen(scale, job.scale, top * job.groups + group * height, job.dtype)
            widen(zero_point, job.zero_point, top * job.groups + group * height, job.dtype)
            stop = min((start | longest - 1) + 1, group_stop, end)
            packed = job.packed + ((top * job.columns + start * height) * bits >> 3)
            source = (
                *(packed, scale, zero_point, job.table),
                *(height, stop - start, job.mantissa_bits, job.exponent_bias),
            )
            word = start >> per_word - 1
            if multiplies:
                x = job.spans + word // SPAN_WORDS * job.tokens * SPAN_BYTES + word % SPAN_WORDS * 4
                add_decoded_products(target, x, job.tokens, source, name)
            else:
                own = target + (start - begin >> per_word - 1) * pitch
                store_weights(own, pitch, per_word, source, name)
            start = stop
            if stop == group_stop:
                group, group_stop = group + 1, group_stop + job.group_size

    return compile_loop(decode, name)


@cache
def tile_loop() -> Loop:
    """Decodes rows to float32 [columns, pitch]. Three fields precede a `MatmulArgs`."""

    def tile(address: int) -> None:
        fields, record = pointer(address + HEADER, np.int64), address + HEADER + 24
        first, last, pitch = fields[0], fields[1], fields[2]
        job, taken = read_record(record, MatmulArgs), pointer(address + 8, np.int64)
        row = fetch_add(taken, LANES)
        while first + row < last:
            call(job.decode, (record, first + row, 0, job.columns, job.out + 4 * row, 4 * pitch, 1))
            row = fetch_add(taken, LANES)

    return compile_loop(tile, "tile")
