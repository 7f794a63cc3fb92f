"""What the matmul programs share: finding their tile, adding up its splits, and storing it.

A tile is [rows, tokens]. That makes the weight the left operand, which can stay in registers. The
grid is (tiles, splits), and each split takes a part of the columns.
"""

import triton.language as tl

from .common import helper, narrow


@helper
def find_tile(slots, rows, block_tokens: tl.constexpr, block_rows: tl.constexpr):
    """The first slot and the rows of this program. Without experts, a slot is a token.

    Eight token tiles go through the rows together, so that both operands stay in cache.
    """
    token_tiles, row_tiles = tl.cdiv(slots, block_tokens), tl.cdiv(rows, block_rows)
    band, within = tl.program_id(0) // (8 * row_tiles), tl.program_id(0) % (8 * row_tiles)
    height = tl.minimum(token_tiles - 8 * band, 8)
    first = (8 * band + within % height) * block_tokens
    return first, within // height * block_rows + tl.arange(0, block_rows)


@helper
def find_operands(
    first, row, sorted_at, experts_at, tokens, rows, top_k, block_slots, block_tokens: tl.constexpr
):
    """The tile's rows of the output, of the input and of the weight.

    Indices past the end wrap around, so that any load may use them. The loops still mask the
    input: otherwise all rows of all programs would wait for the cache lines of a single token.
    """
    token, stored = first + tl.arange(0, block_tokens), row % rows
    if sorted_at is not None:
        token = tl.load(sorted_at + token)
        source = token % tokens // top_k
        stored += tl.load(experts_at + first // block_slots) * rows
    else:
        source = token % tokens
    return token, source, stored


@helper
def add_splits(total, partials_at, counters_at):
    """Returns the sum over the tile's splits, and whether this program is the one that has it.

    The program that finishes last adds them up, in the order of the splits. So the result does not
    depend on which one that is, as it would with atomic additions.
    """
    splits, is_last = tl.num_programs(1), tl.num_programs(1) == 1
    if splits > 1:
        size: tl.constexpr = total.shape[0] * total.shape[1]
        row, token = tl.arange(0, total.shape[0]), tl.arange(0, total.shape[1])
        at = row[:, None] * total.shape[1] + token[None, :] + tl.program_id(0) * splits * size
        tl.store(partials_at + tl.program_id(1) * size + at, total)
        # One thread counts for the whole program, so all threads must have stored by then.
        tl.debug_barrier()
        counter_at = counters_at + tl.program_id(0)
        is_last = tl.atomic_add(counter_at, 1, sem="acq_rel", scope="gpu") == splits - 1
        if is_last:
            tl.store(counter_at, 0)
            total = tl.load(partials_at + at, cache_modifier=".cg")
            for split in range(1, splits):
                total += tl.load(partials_at + split * size + at, cache_modifier=".cg")
    return total, is_last


@helper
def store_tile(total, bias_at, has_bias, out_at, token, row, tokens, rows):
    total += tl.load(bias_at + row, (row < rows) & (has_bias != 0), 0.0).to(tl.float32)[:, None]
    at = out_at + token[None, :].to(tl.int64) * rows + row[:, None]
    inside = (token < tokens)[None, :] & (row < rows)[:, None]
    tl.store(at, narrow(total, out_at.dtype.element_ty), inside)
