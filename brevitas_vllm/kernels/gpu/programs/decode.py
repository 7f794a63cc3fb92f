"""The program that decodes weights of any format, and multiplies in the model's dtype."""

import triton.language as tl

from .common import from_bits, helper, narrow, program, view
from .fields import in_16_bits, integers_in_32_bits, minifloats_in_32_bits, one_by_one
from .tiling import add_splits, find_operands, find_tile, store_tile


@helper
def _slab(
    words, size: tl.constexpr, field: tl.constexpr, pair, form: tl.constexpr, dtype: tl.constexpr
):
    """A slab's weights, and a factor that is still to be applied to their products."""
    factor = 1.0
    if form.has_ptx:
        codes = in_16_bits(words, field, view(pair >> 16, dtype), form, dtype)
        weight = narrow(codes * view(pair, dtype), dtype)
    elif form.scales_exactly:
        weight = minifloats_in_32_bits(words, size, field, from_bits(pair, dtype), form, dtype)
    else:
        # Rounding each weight would cost more here than scaling each group's sum.
        if form.mantissa_bits is None:
            zero_point = from_bits(pair >> 16, dtype) if form.zero_point else 0.0
            weight, factor = integers_in_32_bits(words, size, field, zero_point, form, dtype)
        else:
            weight = minifloats_in_32_bits(words, size, field, 1.0, form, dtype)
        factor *= from_bits(pair, dtype)
    return weight, factor


@helper
def _add_periods(
    total,
    begin,
    end,
    x_at,
    is_token,
    body_at,
    groups_at,
    group_pitch,
    periods: tl.constexpr,
    form: tl.constexpr,
):
    """Adds the products of trips `begin` to `end`, each of which takes this many periods."""
    dtype: tl.constexpr = x_at.dtype.element_ty
    size: tl.constexpr = body_at.dtype.element_ty.primitive_bitwidth
    slab: tl.constexpr = form.slab
    depth: tl.constexpr = form.fields * form.bits // size
    width: tl.constexpr = form.fields * slab
    length: tl.constexpr = periods * width
    # This many neighbouring columns share a scale.
    run: tl.constexpr = min(form.run, length)
    lane = tl.arange(0, slab)
    body_at, x_at = body_at[:, None] + lane[None, :], x_at[None, :] + lane[:, None]
    for trip in range(begin, end):
        start = tl.cast(trip, tl.int32) * length
        words_at, slabs_at = body_at + trip * (periods * depth * slab), x_at + start
        for period in tl.static_range(periods):
            words = ()
            for index in tl.static_range(depth):
                word = tl.load(words_at + (period * depth + index) * slab)
                if not form.has_ptx:
                    word = word.to(tl.uint32)
                words += (word,)
            for at in tl.static_range(period * width, (period + 1) * width, slab):
                x = narrow(tl.load(slabs_at + at, is_token, 0.0), dtype)
                if at % run == 0:
                    part = tl.zeros_like(total)
                    # The scale is the lower half of `pair`, and any zero-point the upper.
                    if form.per_group == 2 or at // run % 2 == 0:
                        column = (form.skipped + start + at).to(tl.uint32)
                        row_word = (column // (form.group_size * 2 // form.per_group)).to(tl.int32)
                        pair = tl.load(groups_at + row_word * group_pitch)[:, None]
                    else:
                        pair >>= 16
                weight, factor = _slab(words, size, at % width // slab, pair, form, dtype)
                if form.has_ptx or form.scales_exactly:
                    total = tl.dot(weight, x, total)
                else:
                    part = tl.dot(weight, x, part)
                    if (at + slab) % run == 0:
                        total = tl.fma(part, factor, total)
    return total


@helper
def _group_values(groups_at, index, stored, group_pitch, dtype: tl.constexpr):
    """The scales or zero-points at these indices within each row, as float32."""
    if groups_at.dtype.element_ty == tl.int32:
        words = tl.load(groups_at + index // 2 * group_pitch + stored[:, None])
        values = from_bits(words >> index % 2 * 16, dtype)
    else:
        values = tl.load(groups_at + index * group_pitch + stored[:, None]).to(tl.float32)
    return values


@program
def decode_matmul(
    x_at,
    body_at,
    tail_at,
    groups_at,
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
    body_columns,
    body_pitch,
    group_pitch,
    top_k,
    block_slots,
    has_bias,
    trips_per_split,
    form: tl.constexpr,
    ragged: tl.constexpr,
    block_tokens: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
):
    """gpu/decode.py describes the layout. If `ragged`, the body is no whole number of trips."""
    first, row = find_tile(slots, rows, block_tokens, block_rows)
    if used_at is not None:  # noqa: SIM102
        if first >= tl.load(used_at):
            return
    token, source, stored = find_operands(
        first, row, sorted_at, experts_at, tokens, rows, top_k, block_slots, block_tokens
    )
    dtype: tl.constexpr = out_at.dtype.element_ty
    x_at += source.to(tl.int64) * columns
    # On AMD's GPUs, the mask would add instructions to the loop.
    is_token = (token < tokens)[None, :] | (not form.has_ptx)
    total = tl.zeros((block_rows, block_tokens), tl.float32)
    if body_at is not None:
        period: tl.constexpr = form.fields * form.slab
        periods: tl.constexpr = block_columns // period
        body_at += stored.to(tl.int64) * body_pitch
        begin, trips = tl.program_id(1) * trips_per_split, body_columns // block_columns
        end = tl.minimum(begin + trips_per_split, trips)
        operands = x_at, is_token, body_at, groups_at + stored, group_pitch
        total = _add_periods(total, begin, end, *operands, periods, form)
    # The last split has the fewest trips, so it takes what is left over.
    if tl.program_id(1) == tl.num_programs(1) - 1:
        if ragged:
            begin, end = trips * periods, body_columns // period
            total = _add_periods(total, begin, end, *operands, 1, form)
        if tail_at is not None:
            width = columns - body_columns
            rows_at = tail_at + stored.to(tl.int64) * tl.cdiv(width * form.bits, 8)
            for start in tl.range(0, width, 16, num_stages=1):
                own = start + tl.arange(0, 16)
                codes = one_by_one(rows_at[:, None], own[None, :], width, form)
                group = (
                    form.skipped + body_columns + tl.minimum(own, width - 1)
                ) // form.group_size
                index = group[None, :] * form.per_group
                if form.zero_point:
                    codes -= _group_values(groups_at, index + 1, stored, group_pitch, dtype)
                    codes = narrow(codes, dtype).to(tl.float32)
                scale = _group_values(groups_at, index, stored, group_pitch, dtype)
                weight = narrow(codes * scale, dtype)
                inside = is_token & (own[:, None] < width)
                x = tl.load(x_at[None, :] + body_columns + own[:, None], inside, 0.0)
                total = tl.dot(weight, narrow(x, dtype), total, input_precision="ieee")
    total, is_last = add_splits(total, partials_at, counters_at)
    if is_last:
        store_tile(total, bias_at, has_bias, out_at, token, row, tokens, rows)
