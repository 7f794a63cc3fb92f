"""The programs of the activation quantizers. Floats are passed as their bits, in int16.

A unit is one group of one token. Its summary is as in numerics/activations.py: for a signed scale
the first value of the largest magnitude, and then the lowest and the highest. A summary of several
summaries is that of all their values, so ranks and tokens exchange nothing else.
"""

import triton.language as tl

from .common import from_bits, helper, program, to_bits


@helper
def _ordered(bits):
    """Integers that sort as the floats do, with NaN at either end. It is its own inverse."""
    return bits ^ ((bits >> 15) & 0x7FFF)


@helper
def _summary(row_at, first, length, begin, end, signed: tl.constexpr, block: tl.constexpr):
    """Summarizes, for each unit, the columns `first + begin` to `first + end` within its row."""
    within = tl.arange(0, block)[None, :]
    low = tl.full((first.shape[0], block), 0x7FFF, tl.int32)
    high, peak = -1 - low, tl.zeros(low.shape, tl.int64)
    for start in range(begin, end, block):
        column = first + start + within
        inside = (start + within < end) & (column >= 0) & (column < length)
        bits = tl.load(row_at + column, inside, 0).to(tl.int32)
        low = tl.minimum(low, tl.where(inside, _ordered(bits), low))
        high = tl.maximum(high, tl.where(inside, _ordered(bits), high))
        if signed:
            # The key sorts by magnitude, then by the earlier column, and it carries the value.
            rank = ((bits & 0x7FFF).to(tl.int64) << 30) - column + (1 << 30)
            peak = tl.maximum(peak, tl.where(inside, rank << 16 | bits & 0xFFFF, 0))
    low, high = _ordered(tl.min(low, 1, keep_dims=True)), _ordered(tl.max(high, 1, keep_dims=True))
    return tl.max(peak, 1, keep_dims=True).to(tl.int16).to(tl.int32) if signed else low, low, high


@helper
def _span(groups, group_size, skipped, columns):
    """If the whole row is one group, this rank may have only a part of it."""
    return tl.where(groups == 1, skipped, 0), tl.minimum(group_size, skipped + columns)


@program
def summarize(
    x_at,
    is_padding_at,
    summaries_at,
    tokens,
    columns,
    groups,
    group_size,
    skipped,
    edges: tl.constexpr,
    signed: tl.constexpr,
    block_groups: tl.constexpr,
    block: tl.constexpr,
):
    """Summarizes each token's first group, and with two edges its last group too."""
    unit = tl.program_id(0) * block_groups + tl.arange(0, block_groups)[:, None]
    token = tl.minimum(unit // edges, tokens - 1)
    if is_padding_at is not None:
        # The first token's values change no statistic, whereas the padding may hold anything.
        token = tl.where(tl.load(is_padding_at + token) != 0, 0, token)
    first = unit % edges * (groups - 1) * group_size - skipped
    begin, end = _span(groups, group_size, skipped, columns)
    summary = _summary(
        x_at + token.to(tl.int64) * columns, first, columns, begin, end, signed, block
    )
    size: tl.constexpr = 3 if signed else 2
    for index in tl.static_range(size):
        tl.store(
            summaries_at + size * unit + index, summary[index + 3 - size], unit < tokens * edges
        )


@helper
def _divide(x, y, dtype: tl.constexpr):
    # Triton's `/` is approximate on a GPU. So is AMD's float16 division, which the compiler would
    # use if it saw both operands come from float16; doubling them is exact.
    twice: tl.constexpr = 2 if dtype == tl.float16 else 1
    return to_bits(tl.div_rn(twice * x, tl.broadcast_to(twice * y, x.shape)), dtype)


@helper
def _add(bits, addend, dtype: tl.constexpr):
    return to_bits(from_bits(bits, dtype) + addend, dtype)


@helper
def _quantized_scale(bits, global_scale, scales_at, dtype: tl.constexpr):
    """Takes the steps that the second and the third row of `scales_at` are for."""
    value = tl.broadcast_to(from_bits(bits, dtype), global_scale.shape)
    code = tl.load(scales_at + (1 << 16) + _divide(value, global_scale, dtype))
    return tl.load(scales_at + (2 << 16) + to_bits(from_bits(code, dtype) * global_scale, dtype))


@program
def quantize(
    x_at,
    summaries_at,
    scale_at,
    zero_point_at,
    global_scale_at,
    scales_at,
    lookup_at,
    byte_lookup_at,
    codes_at,
    values_at,
    token_scale_at,
    nearest_at,
    rest_at,
    tokens,
    count,
    columns,
    groups,
    scale_pitch,
    global_pitch,
    group_size,
    skipped,
    form: tl.constexpr,
    dtype: tl.constexpr,
    block_groups: tl.constexpr,
    block: tl.constexpr,
):
    """Quantizes `block_groups` units, `block` columns at a time.

    `summaries_at` has `count` values for each token, or in all if the scale is per tensor.
    """
    unit = tl.program_id(0) * block_groups + tl.arange(0, block_groups)[:, None]
    token, group, exists = (unit // groups).to(tl.int64), unit % groups, unit < tokens * groups
    first, length = group * group_size - skipped, tl.where(exists, columns, 0)
    begin, end = _span(groups, group_size, skipped, columns)
    own, signed = token * scale_pitch + group, form.statistic == "signed_absmax"
    if form.statistic is not None:
        if summaries_at is None or form.pieces is not None:
            summary = _summary(x_at + token * columns, first, length, begin, end, signed, block)
        if form.per_tensor:
            zero = tl.zeros((1, 1), tl.int32)
            summary = _summary(summaries_at, zero, count, 0, count, signed, block_groups * block)
        elif summaries_at is not None:
            start, stop = tl.zeros_like(group), tl.where(exists, count, 0)
            if form.pieces is not None:
                start = tl.where(group == 0, form.pieces[0], form.pieces[2])
                stop = tl.minimum(stop, tl.where(group == 0, form.pieces[1], form.pieces[3]))
            shared = _summary(summaries_at + token * count, start, stop, 0, count, signed, 32)
            if form.pieces is not None:
                is_edge = (group == 0) | (group == groups - 1)
                shared = (
                    tl.where(is_edge, shared[0], summary[0]),
                    tl.where(is_edge, shared[1], summary[1]),
                    tl.where(is_edge, shared[2], summary[2]),
                )
            summary = shared
        peak, low, high = summary
        # A float is below zero, or NaN with its sign set, just if its bits are below zero.
        lowest = from_bits(tl.minimum(low, 0), dtype)
        if form.statistic == "absmax":
            statistic = tl.maximum(low & 0x7FFF, high & 0x7FFF)
        elif signed:
            statistic = (peak ^ 0x8000) & 0xFFFF
        else:
            if form.ends_in_zeros:
                high = tl.where(group == groups - 1, tl.maximum(high, 0), high)
            statistic = _add(high, -lowest, dtype) & 0x7FFF
        scale_bits = tl.load(scales_at + statistic)
        if global_scale_at is not None:
            global_bits = tl.load(global_scale_at + token * global_pitch, exists, 0)
            scale_bits = _quantized_scale(
                scale_bits, from_bits(global_bits, dtype), scales_at, dtype
            )
        tl.store(scale_at + own, scale_bits, exists)
        if zero_point_at is not None:
            zero_bits = _divide(-lowest, from_bits(scale_bits, dtype), dtype)
            zero_bits = _add(zero_bits, form.lowest, dtype)
            if form.whole:
                zero_bits = tl.load(lookup_at + zero_bits)
            tl.store(zero_point_at + own, zero_bits, exists)
    else:
        scale_bits = tl.load(scale_at + own, exists, 0)
        if zero_point_at is not None:
            zero_bits = tl.load(zero_point_at + own, exists, 0)
    scale = from_bits(scale_bits, dtype)
    if zero_point_at is not None:
        zero_point = from_bits(zero_bits, dtype)
    if token_scale_at is not None:
        tl.store(token_scale_at + token, scale, exists)
    if nearest_at is not None:
        steps = tl.where(zero_point > form.lowest, zero_point + (0.5 - form.lowest), 0.0)
        nearest = tl.minimum(steps, form.highest - form.lowest).to(tl.int32) + form.lowest
        tl.store(nearest_at + token, nearest.to(tl.int32) - form.offset, exists)
        tl.store(rest_at + token, zero_point - nearest, exists)
    within = tl.arange(0, block)[None, :]
    for start in range(begin, end, block):
        column = first + start + within
        inside = (start + within < group_size) & (column >= 0) & (column < length)
        at = token * columns + column
        scaled = _divide(from_bits(tl.load(x_at + at, inside, 0), dtype), scale, dtype)
        if zero_point_at is not None:
            scaled = _add(scaled, zero_point, dtype)
        if byte_lookup_at is not None:
            tl.store(codes_at + at, tl.load(byte_lookup_at + scaled), inside)
        else:
            code = tl.load(lookup_at + scaled)
            tl.store(codes_at + at, code, inside)
            if zero_point_at is not None:
                code = _add(code, -zero_point, dtype)
            tl.store(values_at + at, to_bits(from_bits(code, dtype) * scale, dtype), inside)
