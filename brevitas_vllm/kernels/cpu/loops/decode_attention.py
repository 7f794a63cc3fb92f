"""The loop of paged attention in bfloat16, for a step in which each request has one token.

Threads first share the writing of the new keys and values, and then the heads of all requests.
"""

from functools import cache

import numpy as np

from ..panels import LARGEST_HEAD, AttentionArgs
from ..threads import HEADER, Loop
from .memory import fetch_add, on_stack, pointer, read_record, reinterpret
from .rows import BLOCK, add_weighted_rows, store_dots
from .scalars import read, to_bfloat16
from .target import compile_loop, inline

# The softmax takes at most this many keys at a time, and rescales its sums if their peak is higher.
_KEYS = 64
_HEADS_BYTES, _SCORES_BYTES, _TERMS_BYTES = 4 * BLOCK * LARGEST_HEAD, 4 * BLOCK * _KEYS, 8 * BLOCK


@inline
def _entry(job: AttentionArgs, block: int, head: int, offset: int) -> int:
    """The address of a key in the cache. Its value follows it."""
    return job.cache + 2 * (
        block * job.block_stride + head * job.head_stride + offset * job.slot_stride
    )


@inline
def _write_cache(job: AttentionArgs, request: int) -> None:
    slot = pointer(job.slots, np.int64)[request]
    for head in range(job.kv_heads if 0 <= slot < job.blocks * job.block_size else 0):
        entry = pointer(_entry(job, slot // job.block_size, head, slot % job.block_size), np.uint16)
        key = pointer(job.key + 2 * (request * job.key_stride + head * job.size), np.uint16)
        value = pointer(job.value + 2 * (request * job.value_stride + head * job.size), np.uint16)
        for i in range(job.size):
            entry[i], entry[job.size + i] = key[i], value[i]


@inline
def _to_weights(scores_at: int, keys: int, terms_at: int, totals_at: int, size: int) -> None:
    """Turns scores into their exponentials. The terms are the peak so far, and their sum so far."""
    scores, terms = pointer(scores_at, np.float32), pointer(terms_at, np.float32)
    peak = terms[0]
    for key in range(keys):
        peak = max(peak, scores[key])
    if peak > terms[0]:
        factor = np.exp(terms[0] - peak)
        terms[0], terms[1] = peak, terms[1] * factor
        for i in range(size):
            pointer(totals_at, np.float32)[i] *= factor
    total = np.float32(0)
    for key in range(keys):
        scores[key] = np.exp(scores[key] - peak)
        total += scores[key]
    terms[1] += total


@inline
def _attend(job: AttentionArgs, request: int, kv_head: int, first: int, heads: int) -> None:
    """For up to `BLOCK` heads of queries, which share a head of the cache."""
    queries, totals = on_stack(_HEADS_BYTES), on_stack(_HEADS_BYTES)
    scores, terms = on_stack(_SCORES_BYTES), on_stack(_TERMS_BYTES)
    scale = np.float32(reinterpret(job.scale, np.float64))
    for i in range(heads * job.size):
        query = read(job.query, request * job.query_stride + first * job.size + i, 0)
        pointer(queries, np.float32)[i], pointer(totals, np.float32)[i] = query * scale, 0
    for head in range(heads):
        pointer(terms, np.float32)[2 * head], pointer(terms, np.float32)[2 * head + 1] = -np.inf, 0
    length = int(pointer(job.lengths, np.int32)[request])
    table, pitch = job.table + 4 * request * job.table_width, 2 * job.slot_stride
    start = max(length - job.window, 0) if job.window else 0
    while start < length:
        index, offset = start // job.block_size, start % job.block_size
        block = int(pointer(table, np.int32)[index]) if index < job.table_width else -1
        if not 0 <= block < job.blocks:
            break
        keys = min(_KEYS, job.block_size - offset, length - start)
        entries = _entry(job, block, kv_head, offset)
        for key in range(keys):
            store_dots(
                (scores + 4 * key, 4 * _KEYS, entries + key * pitch, queries, heads, job.size)
            )
        for head in range(heads):
            weights, own = scores + 4 * head * _KEYS, totals + 4 * head * job.size
            _to_weights(weights, keys, terms + 8 * head, own, job.size)
            add_weighted_rows((own, weights, entries + 2 * job.size, pitch, keys, job.size))
        start += keys
    for head in range(heads):
        # A block outside the cache gives NaN, since a loop cannot raise an error.
        total = read(terms, 2 * head + 1, 1) if start == length else np.float32(np.nan)
        out = pointer(job.out + 2 * (request * job.heads + first + head) * job.size, np.uint16)
        for i in range(job.size):
            out[i] = to_bfloat16(read(totals, head * job.size + i, 1) / total)


@cache
def decode_attention_loop() -> Loop:
    def attend(address: int) -> None:
        job = read_record(address + HEADER, AttentionArgs)
        taken, written = pointer(address + 8, np.int64), pointer(address + 16, np.int64)
        tasks_taken, new = pointer(address + 24, np.int64), job.requests if job.key else 0
        request = fetch_add(taken, 1)
        while request < new:
            _write_cache(job, request)
            fetch_add(written, 1)
            request = fetch_add(taken, 1)
        # With prefix caching, a request may read what another one writes in the same step.
        while fetch_add(written, 0) < new:
            pass
        group = job.heads // job.kv_heads
        parts = -(-group // BLOCK)
        task = fetch_add(tasks_taken, 1)
        while task < job.requests * job.kv_heads * parts:
            kv_head, done = task // parts % job.kv_heads, task % parts * BLOCK
            first, heads = kv_head * group + done, min(BLOCK, group - done)
            _attend(job, task // parts // job.kv_heads, kv_head, first, heads)
            task = fetch_add(tasks_taken, 1)

    return compile_loop(attend, "decode_attention")
