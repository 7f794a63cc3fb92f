"""The program that multiplies one-byte codes as they are, and scales the sums."""

import triton.language as tl

from .common import helper, program
from .tiling import add_splits, find_operands, find_tile, store_tile


@helper
def _code_sums(x_at, columns):
    sums, column = tl.zeros((x_at.shape[0],), tl.int32), tl.arange(0, 64)[None, :]
    for start in range(0, columns, 64):
        codes = tl.load(x_at[:, None] + start + column, column < columns - start, 0)
        sums += tl.sum(codes.to(tl.int32), 1)
    return sums


@program
def scaled_matmul(
    x_at,
    x_scale_at,
    x_nearest_at,
    x_rest_at,
    weight_at,
    scale_at,
    nearest_at,
    rest_at,
    row_sums_at,
    bias_at,
    sorted_at,
    experts_at,
    used_at,
    partials_at,
    counters_at,
    out_at,
    tokens,
    slots,
    rows,
    columns,
    top_k,
    block_slots,
    has_bias,
    trips_per_split,
    ragged: tl.constexpr,
    parts: tl.constexpr,
    block_tokens: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
):
    """Each zero-point comes as its nearest code and the rest, as `ByteCodes` describes.

    `row_sums_at` has the sum over each row of the weight's codes, minus their nearest.
    """
    first, row = find_tile(slots, rows, block_tokens, block_rows)
    if used_at is not None:  # noqa: SIM102
        if first >= tl.load(used_at):
            return
    token, source, stored = find_operands(
        first, row, sorted_at, experts_at, tokens, rows, top_k, block_slots, block_tokens
    )
    x_at += source.to(tl.int64) * columns
    weight_at += stored.to(tl.int64) * columns
    column, is_token = tl.arange(0, block_columns // parts), (token < tokens)[None, :]
    integer: tl.constexpr = x_at.dtype.element_ty == tl.int8
    total = tl.zeros((block_rows, block_tokens), tl.int32 if integer else tl.float32)
    begin = tl.program_id(1) * trips_per_split
    for trip in range(begin, tl.minimum(begin + trips_per_split, tl.cdiv(columns, block_columns))):
        for part in tl.static_range(parts):
            at = trip * block_columns + part * column.shape[0] + column
            if ragged:
                x = tl.load(x_at[None, :] + at[:, None], is_token & (at[:, None] < columns), 0.0)
                weight = tl.load(weight_at[:, None] + at[None, :], at[None, :] < columns, 0.0)
            else:
                x = tl.load(x_at[None, :] + at[:, None], is_token, 0.0)
                weight = tl.load(weight_at[:, None] + at[None, :])
            if integer:
                total = tl.dot(weight, x, total, out_dtype=tl.int32)
            else:
                # Hopper sums FP8 products in fewer bits than float32, so limit each such sum.
                total = tl.dot(weight, x, total, max_num_imprecise_acc=min(column.shape[0], 128))
    total, is_last = add_splits(total, partials_at, counters_at)
    if is_last:
        # The nearest codes come off in integers, so no digits are lost to cancellation.
        if nearest_at is not None:
            x_sums = _code_sums(x_at, columns)
            total -= tl.load(nearest_at + stored)[:, None] * x_sums[None, :]
        if x_nearest_at is not None:
            x_nearest, row_sums = tl.load(x_nearest_at + source), tl.load(row_sums_at + stored)
            total -= row_sums[:, None] * x_nearest[None, :]
        result = total.to(tl.float32)
        if x_nearest_at is not None:
            x_rest = tl.load(x_rest_at + source)
            result -= row_sums.to(tl.float32)[:, None] * x_rest[None, :]
        if nearest_at is not None:
            if x_nearest_at is not None:
                x_sums = (x_sums - columns * x_nearest).to(tl.float32) - columns * x_rest
            result -= tl.load(rest_at + stored)[:, None] * x_sums.to(tl.float32)[None, :]
        result *= tl.load(x_scale_at + source)[None, :]
        result *= tl.load(scale_at + stored).to(tl.float32)[:, None]
        store_tile(result, bias_at, has_bias, out_at, token, row, tokens, rows)
