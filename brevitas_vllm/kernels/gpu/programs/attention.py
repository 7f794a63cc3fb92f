"""The program of attention with a quantized softmax. Floats are passed as their bits, in int16.

A probability can be quantized only once its row's sum is known. So the keys are read twice: first
for the largest score and the sum, and then for the probabilities, which weight the values.
"""

import triton.language as tl

from .common import from_bits, helper, program, to_bits, view


@helper
def _entries(rows_at, decoded_at, inside, half: tl.constexpr, dtype: tl.constexpr):
    """The keys, which are half 0 of the cache, or the values. Those not `inside` are zero."""
    bits = tl.load(rows_at, inside, 0).to(tl.int32)
    if decoded_at is not None:
        bits = tl.load(decoded_at + 256 * half + bits, inside, 0).to(tl.int32)
    return view(bits, dtype)


@helper
def _scores(query, keys, behind, reach, dtype: tl.constexpr):
    """They are rounded to 16 bits, as in Brevitas."""
    scores = from_bits(to_bits(tl.dot(query, tl.trans(keys)), dtype), dtype)
    return tl.where((behind >= 0) & (behind < reach), scores, float("-inf"))


@program
def attention(
    query_at,
    cache_at,
    decoded_at,
    lookup_at,
    block_table_at,
    starts_at,
    lengths_at,
    out_at,
    table_pitch,
    block_pitch,
    head_pitch,
    token_pitch,
    page_size,
    one: tl.constexpr,
    heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    window: tl.constexpr,
    is_bfloat16: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
    block_size: tl.constexpr,
):
    """A row is one token's query for one of the `group` heads that share a KV head."""
    dtype: tl.constexpr = tl.bfloat16 if is_bfloat16 else tl.float16
    first_row, request, kv_head = tl.program_id(0) * block_rows, tl.program_id(1), tl.program_id(2)
    first_token, length = tl.load(starts_at + request), tl.load(lengths_at + request)
    count = tl.load(starts_at + request + 1) - first_token
    if (first_row >= count * group) | (length < count):
        return
    row, column = first_row + tl.arange(0, block_rows)[:, None], tl.arange(0, block_size)[None, :]
    token = tl.minimum(row // group, count - 1)
    own = ((first_token + token).to(tl.int64) * heads + kv_head * group + row % group) * head_size
    query = view(tl.load(query_at + own + column, column < head_size, 0), dtype)
    position, end = length - count + token, length - count + tl.max(token) + 1
    reach = length if window is None else window
    begin = tl.maximum(length - count + first_row // group + 1 - reach, 0)
    pages_at = block_table_at + request.to(tl.int64) * table_pitch
    head_at = cache_at + kv_head.to(tl.int64) * head_pitch + column

    # The peak starts finite, since a row may see no key of a tile.
    peak, total = tl.full((block_rows, 1), -3e38, tl.float32), tl.zeros((block_rows, 1), tl.float32)
    output = tl.zeros((block_rows, block_size), tl.float32)
    for is_second in tl.static_range(2):
        # The tiles of keys are aligned, so that a query's sums are the same in every batch.
        for start in range(begin // block_keys * block_keys, end, block_keys):
            key = start + tl.arange(0, block_keys)
            is_key = (key >= begin) & (key < end)
            page = tl.load(pages_at + key // page_size, is_key, 0).to(tl.int64)
            rows_at = head_at + (page * block_pitch + key % page_size * token_pitch)[:, None]
            inside = is_key[:, None] & (column < head_size)
            keys = _entries(rows_at, decoded_at, inside, 0, dtype)
            scores = _scores(query, keys, position - key[None, :], reach, dtype)
            if is_second:
                bits = to_bits(tl.exp(scores - peak) / total, dtype)
                # A NaN has bits beyond the table, and must stay NaN.
                weights = view(tl.load(lookup_at + bits, bits <= one, 0x7FFF), dtype)
                values = _entries(rows_at + head_size, decoded_at, inside, 1, dtype)
                output = tl.dot(weights, values, output)
            else:
                higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
                added = tl.sum(tl.exp(scores - higher), 1, keep_dims=True)
                peak, total = higher, total * tl.exp(peak - higher) + added
    is_real = (row < count * group) & (column < head_size)
    tl.store(out_at + own + column, to_bits(output, dtype).to(tl.int16), is_real)
