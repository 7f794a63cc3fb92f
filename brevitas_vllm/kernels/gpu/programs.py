"""The Triton programs. Importing this imports Triton.

Triton's interpreter has no bfloat16 arithmetic, so under it values are rounded to bfloat16 but kept
in float32.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Under the interpreter, helpers stay plain functions: each call of a jitted one takes milliseconds.
_helper = (lambda function: function) if INTERPRETED else triton.jit
# Compile one binary for any number of tokens, so that the binary that serves is the probed one.
_program = triton.jit(do_not_specialize=["tokens", "scale_pitch", "x_scale_pitch"])


@_helper
def _to_bits(x, dtype: tl.constexpr):
    """Round float32 to 16 bits, to nearest and ties to even. The bits come as an int32."""
    if dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(x == x, nearest.to(tl.int32), 0x7FFF)
    return x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)


@_helper
def _from_bits(bits, dtype: tl.constexpr):
    if dtype == tl.bfloat16:
        return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@_helper
def _narrow(x, dtype: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16:
        return _from_bits(_to_bits(x.to(tl.float32), dtype), dtype)
    return x.to(dtype)


@_program
def quantize(
    x_at,
    scale_at,
    zero_point_at,
    scales_at,
    lookup_at,
    codes_at,
    values_at,
    narrow_lookup_at,
    tokens,
    columns,
    groups,
    scale_pitch,
    group_size,
    skipped,
    dtype: tl.constexpr,
    block_groups: tl.constexpr,
    block: tl.constexpr,
):
    """Quantizes `block_groups` groups, `block` columns at a time. Floats are passed as bits."""
    unit = tl.program_id(0) * block_groups + tl.arange(0, block_groups)[:, None]
    token, group, exists = (unit // groups).to(tl.int64), unit % groups, unit < tokens * groups
    first, within = group * group_size - skipped, tl.arange(0, block)[None, :]
    # If the whole row is one group, this rank may have only a part of it.
    begin = tl.where(groups == 1, skipped, 0)
    end = tl.minimum(group_size, skipped + columns)
    own = token * scale_pitch + group
    if scales_at is not None:
        peaks = tl.zeros((block_groups, block), tl.int32)
        for start in range(begin, end, block):
            column = first + start + within
            inside = exists & (start + within < group_size) & (column >= 0) & (column < columns)
            bits = tl.load(x_at + token * columns + column, inside, 0).to(tl.int32)
            # Without the sign, floats sort like their bit patterns, with NaN as the largest.
            peaks = tl.maximum(peaks, bits & 0x7FFF)
        scale_bits = tl.load(scales_at + tl.max(peaks, 1, keep_dims=True))
        tl.store(scale_at + own, scale_bits, exists)
    else:
        scale_bits = tl.load(scale_at + own, exists, 0)
    scale = _from_bits(scale_bits, dtype)
    if zero_point_at is not None:
        zero_point = _from_bits(tl.load(zero_point_at + own, exists, 0), dtype)
    for start in range(begin, end, block):
        column = first + start + within
        inside = exists & (start + within < group_size) & (column >= 0) & (column < columns)
        at = token * columns + column
        x = _from_bits(tl.load(x_at + at, inside, 0), dtype)
        # Triton's `/` is approximate on a GPU. So is AMD's float16 division, which the compiler
        # would use if it saw both operands come from float16; doubling them is exact.
        twice: tl.constexpr = 2 if dtype == tl.float16 else 1
        scaled = _to_bits(tl.div_rn(twice * x, tl.broadcast_to(twice * scale, x.shape)), dtype)
        if zero_point_at is not None:
            scaled = _to_bits(_from_bits(scaled, dtype) + zero_point, dtype)
        if narrow_lookup_at is not None:
            tl.store(codes_at + at, tl.load(narrow_lookup_at + scaled), inside)
        else:
            code = tl.load(lookup_at + scaled)
            tl.store(codes_at + at, code, inside)
            if values_at is not None:
                value = _from_bits(code, dtype)
                if zero_point_at is not None:
                    value = _from_bits(_to_bits(value - zero_point, dtype), dtype)
                tl.store(values_at + at, _to_bits(value * scale, dtype).to(tl.int16), inside)


@_helper
def _finish(total, bias_at, out_at, token, row, rows, is_token):
    if bias_at is not None:
        total += tl.load(bias_at + row, row < rows, 0).to(tl.float32)[None, :]
    result = _narrow(total, out_at.dtype.element_ty)
    at = out_at + token[:, None].to(tl.int64) * rows + row[None, :]
    tl.store(at, result, is_token[:, None] & (row < rows)[None, :])


@_helper
def _tile(tokens, rows, block_tokens: tl.constexpr, block_rows: tl.constexpr):
    """The token tile and the row tile of this program.

    Eight token tiles go through the rows together, so that both operands stay in cache.
    """
    token_tiles, row_tiles = tl.cdiv(tokens, block_tokens), tl.cdiv(rows, block_rows)
    band, within = tl.program_id(0) // (8 * row_tiles), tl.program_id(0) % (8 * row_tiles)
    height = tl.minimum(token_tiles - 8 * band, 8)
    return 8 * band + within % height, within // height


@_program
def scaled_matmul(
    x_at,
    x_scale_at,
    weight_at,
    scale_at,
    bias_at,
    out_at,
    tokens,
    rows,
    columns,
    x_scale_pitch,
    block_tokens: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
):
    """Multiplies one-byte codes as they are, and scales the sums."""
    token_tile, row_tile = _tile(tokens, rows, block_tokens, block_rows)
    token = token_tile * block_tokens + tl.arange(0, block_tokens)
    row, column = row_tile * block_rows + tl.arange(0, block_rows), tl.arange(0, block_columns)
    # Indices past the last token or row wrap around, so that the loop needs no masks for them.
    x_at += (token % tokens)[:, None].to(tl.int64) * columns + column[None, :]
    weight_at += (row % rows)[None, :].to(tl.int64) * columns + column[:, None]
    integer: tl.constexpr = x_at.dtype.element_ty == tl.int8
    total = tl.zeros((block_tokens, block_rows), tl.int32 if integer else tl.float32)
    for start in range(0, columns, block_columns):
        x = tl.load(x_at + start, column[None, :] < columns - start, 0.0)
        weight = tl.load(weight_at + start, column[:, None] < columns - start, 0.0)
        if integer:
            total = tl.dot(x, weight, total, out_dtype=tl.int32)
        else:
            # Hopper sums FP8 products in fewer bits than float32, so limit each such sum to a
            # block.
            total = tl.dot(x, weight, total, max_num_imprecise_acc=min(block_columns, 128))
    x_scale = tl.load(x_scale_at + (token % tokens) * x_scale_pitch).to(tl.float32)
    scale = tl.load(scale_at + row % rows).to(tl.float32)
    scaled = total.to(tl.float32) * x_scale[:, None] * scale[None, :]
    _finish(scaled, bias_at, out_at, token, row, rows, token < tokens)


@_helper
def _plane(row_at, start, width, before: tl.constexpr, bits: tl.constexpr, block: tl.constexpr):
    """Reads a block of columns from the plane that has each code's `bits` bits from `before` up."""
    word = start // 32 * bits + tl.arange(0, block * bits // 32)[None, :]
    words = tl.load(row_at[:, None] + width // 32 * before + word, word < width // 32 * bits, 0)
    fields = words[:, :, None] >> (tl.arange(0, 32 // bits) * bits)[None, None, :]
    return tl.reshape(fields & ((1 << bits) - 1), (row_at.shape[0], block)) << before


@_helper
def _codes(
    patterns,
    bits: tl.constexpr,
    signed: tl.constexpr,
    mantissa_bits: tl.constexpr,
    exponent_bias: tl.constexpr,
):
    if mantissa_bits is not None:
        magnitude = (patterns & ((1 << (bits - 1)) - 1)) << (23 - mantissa_bits)
        normal = (magnitude + ((127 - exponent_bias) << 23)).to(tl.float32, bitcast=True)
        # A subnormal code was decoded with an implicit leading one, so subtract that.
        size = tl.minimum(normal, 2 * normal - 2.0 ** (1 - exponent_bias))
        sign = (patterns >> (bits - 1)) << 31
        return (size.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    # Put the code in the mantissa of 2**23 and subtract that, which is faster than a conversion.
    middle: tl.constexpr = 1 << (bits - 1) if signed else 0
    shifted = ((patterns ^ middle) | 0x4B000000).to(tl.float32, bitcast=True)
    return shifted - (8388608.0 + middle)


@_program
def decode_matmul(
    x_at,
    weight_at,
    scale_at,
    zero_point_at,
    bias_at,
    ends_at,
    out_at,
    tokens,
    rows,
    columns,
    groups,
    skipped,
    experts,
    group_size: tl.constexpr,
    run: tl.constexpr,
    bits: tl.constexpr,
    signed: tl.constexpr,
    mantissa_bits: tl.constexpr,
    exponent_bias: tl.constexpr,
    block_experts: tl.constexpr,
    block_tokens: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
):
    """Decodes a tile of weights to Brevitas' own values, and multiplies in the model's dtype.

    Each `run` consecutive columns lie in one group, and so share a scale. With `ends_at`, the
    weight is several experts' matrices of `rows` rows each.
    """
    if ends_at is not None:
        row_tiles = tl.cdiv(rows, block_rows)
        token_tile, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
        each = tl.arange(0, block_experts)
        ends = tl.load(ends_at + each, each < experts, 0).to(tl.int32)
        begins = tl.load(ends_at + each - 1, (each > 0) & (each < experts), 0).to(tl.int32)
        tiles = tl.cdiv(ends - begins, block_tokens)
        before = tl.cumsum(tiles, 0) - tiles
        mine = (before <= token_tile) & (token_tile < before + tiles)
        last = tl.sum(tl.where(mine, ends, 0))
        if last == 0:
            return
        first = tl.sum(tl.where(mine, begins + (token_tile - before) * block_tokens, 0))
        top = tl.sum(tl.where(mine, each, 0)).to(tl.int64) * rows
    else:
        token_tile, row_tile = _tile(tokens, rows, block_tokens, block_rows)
        first, last, top = token_tile * block_tokens, tokens, 0
    dtype: tl.constexpr = out_at.dtype.element_ty
    token = first + tl.arange(0, block_tokens)
    row, column = row_tile * block_rows + tl.arange(0, block_rows), tl.arange(0, block_columns)
    stored, width = top + (row % rows).to(tl.int64), tl.cdiv(columns, 32) * 32
    row_at = weight_at + stored * (width // 32 * bits)
    x_at += token[:, None].to(tl.int64) * columns + column[None, :]
    total = tl.zeros((block_tokens, block_rows), tl.float32)
    for start in range(0, columns, block_columns):
        patterns = tl.zeros((block_rows, block_columns), tl.int32)
        for power in tl.static_range(4):
            if bits & (1 << power):
                patterns |= _plane(
                    row_at, start, width, bits & ((1 << power) - 1), 1 << power, block_columns
                )
        codes = _codes(patterns, bits, signed, mantissa_bits, exponent_bias)
        codes = tl.reshape(codes, (block_rows, block_columns // run, run))
        group = (skipped + start + tl.arange(0, block_columns // run) * run) // group_size
        own = (stored[:, None] * groups + tl.minimum(group, groups - 1)[None, :])[:, :, None]
        if zero_point_at is not None:
            codes = _narrow(codes - tl.load(zero_point_at + own).to(tl.float32), dtype)
        values = _narrow(codes.to(tl.float32) * tl.load(scale_at + own).to(tl.float32), dtype)
        inside = (token < last)[:, None] & (column < columns - start)[None, :]
        x = _narrow(tl.load(x_at + start, inside, 0.0), dtype)
        weight = tl.trans(tl.reshape(values, (block_rows, block_columns)))
        total = tl.dot(x, weight, total, input_precision="ieee")
    _finish(total, bias_at, out_at, token, row, rows, token < last)


@triton.jit(do_not_specialize=["count"])
def hadamard(
    x_at,
    left_at,
    right_at,
    out_at,
    count,
    height,
    width,
    left_factor,
    right_factor,
    block_out: tl.constexpr,
    block_height: tl.constexpr,
    block_width: tl.constexpr,
):
    """Computes `left @ X @ right` on the matrix units, for one [height, width] piece X of `x`.

    `x` has `count` rows in all. The result equals the flattened piece times a Kronecker product of
    the two matrices, which are padded with zeros to the block sizes.
    """
    dtype: tl.constexpr = out_at.dtype.element_ty
    top = tl.program_id(0).to(tl.int64) * height
    inner, column = tl.arange(0, block_height), tl.arange(0, block_width)
    is_column = (column < width)[None, :]
    inside = ((inner < height) & (top + inner < count))[:, None] & is_column
    x = _narrow(
        tl.load(x_at + (top + inner)[:, None] * width + column[None, :], inside, 0.0), dtype
    )
    own = tl.program_id(1) * block_out + tl.arange(0, block_out)
    if left_at is not None:
        left = _narrow(tl.load(left_at + own[:, None] * block_height + inner[None, :]), dtype)
        x = _narrow(tl.dot(left, x, input_precision="ieee") * left_factor, dtype)
    right = _narrow(tl.load(right_at + column[:, None] * block_width + column[None, :]), dtype)
    result = _narrow(tl.dot(x, right, input_precision="ieee") * right_factor, dtype)
    inside = ((own < height) & (top + own < count))[:, None] & is_column
    tl.store(out_at + (top + own)[:, None] * width + column[None, :], result, inside)
