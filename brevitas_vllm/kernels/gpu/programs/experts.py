"""The programs around the two matmuls of a block of experts. A pair is a token and one choice."""

import triton.language as tl

from .common import helper, narrow, program


@helper
def _local_ids(ids_at, map_at, pair, count):
    """vLLM gives the id -1 to the padding of a batch, so the map begins with an entry for that."""
    return tl.load(map_at + 1 + tl.load(ids_at + pair, pair < count, -1))


@program
def route(
    ids_at,
    map_at,
    local_at,
    sorted_at,
    experts_at,
    used_at,
    table_at,
    gathered_at,
    count,
    experts,
    block_slots,
    scale_pitch,
    table_rows: tl.constexpr,
    bins: tl.constexpr,
    block: tl.constexpr,
):
    """Fills a `Routing` for `count` pairs. Each program lists the pairs of one expert."""
    expert, each, within = tl.program_id(0), tl.arange(0, bins), tl.arange(0, block)
    counts = tl.zeros((bins,), tl.int32)
    for start in range(0, count, block):
        counts += tl.histogram(_local_ids(ids_at, map_at, start + within, count), bins)
    padded = tl.cdiv(counts, block_slots) * block_slots
    slot = tl.sum(tl.where(each < expert, padded, 0))
    end = tl.sum(tl.where(each <= expert, padded, 0))
    for start in range(slot // block_slots, end // block_slots, block):
        tl.store(experts_at + start + within, expert, start + within < end // block_slots)
    for start in range(0, count, block):
        pair = start + within
        local = _local_ids(ids_at, map_at, pair, count)
        mine = (local == expert).to(tl.int32)
        tl.store(sorted_at + slot + tl.cumsum(mine, 0) - 1, pair, mine == 1)
        slot += tl.sum(mine)
        if start // block % experts == expert:
            tl.store(local_at + pair, local, pair < count)
            for index in tl.static_range(table_rows):
                values = tl.load(table_at + index * (experts + 1) + local)
                tl.store(gathered_at + index * scale_pitch + pair, values, pair < count)
    tl.store(sorted_at + slot + within, count, slot + within < end)
    if expert == experts - 1:
        tl.store(used_at, end)


@program
def silu_and_mul(x_at, out_at, columns, block: tl.constexpr):
    """From [pairs, 2 * columns]. It rounds after the SiLU and after the product, as torch does."""
    dtype: tl.constexpr = out_at.dtype.element_ty
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    x_at += pair * 2 * columns + column
    gate = tl.load(x_at, column < columns).to(tl.float32)
    up = tl.load(x_at + columns, column < columns).to(tl.float32)
    activated = narrow(gate / (1 + tl.exp(-gate)), dtype).to(tl.float32)
    tl.store(out_at + pair * columns + column, narrow(activated * up, dtype), column < columns)


@program
def combine(x_at, weights_at, local_at, out_at, columns, experts, top_k, block: tl.constexpr):
    """Adds up each token's weighted pairs in float32, without those of other ranks' experts."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for choice in range(top_k):
        pair = token * top_k + choice
        if tl.load(local_at + pair) < experts:
            x = tl.load(x_at + pair * columns + column, column < columns).to(tl.float32)
            total += x * tl.load(weights_at + pair).to(tl.float32)
    result = narrow(total, out_at.dtype.element_ty)
    tl.store(out_at + token * columns + column, result, column < columns)
