"""The program of a Hadamard rotation."""

import triton.language as tl

from .common import narrow, program


@program
def hadamard(
    x_at,
    left_at,
    right_at,
    out_at,
    count,
    columns,
    padded_width,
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
    the two matrices, which are padded with zeros to the block sizes. With a `padded_width`, each
    token's `columns` are read as if zeros followed them up to that width.
    """
    dtype: tl.constexpr = out_at.dtype.element_ty
    top = tl.program_id(0).to(tl.int64) * height
    inner, column = tl.arange(0, block_height), tl.arange(0, block_width)
    is_column = (column < width)[None, :]
    inside = ((inner < height) & (top + inner < count))[:, None] & is_column
    at, stored = (top + inner)[:, None] * width + column[None, :], inside
    if padded_width is not None:
        stored &= at % padded_width < columns
        at = at // padded_width * columns + at % padded_width
    x = narrow(tl.load(x_at + at, stored, 0.0), dtype)
    own = tl.program_id(1) * block_out + tl.arange(0, block_out)
    if left_at is not None:
        left = narrow(tl.load(left_at + own[:, None] * block_height + inner[None, :]), dtype)
        x = narrow(tl.dot(left, x, input_precision="ieee") * left_factor, dtype)
    right = narrow(tl.load(right_at + column[:, None] * block_width + column[None, :]), dtype)
    result = narrow(tl.dot(x, right, input_precision="ieee") * right_factor, dtype)
    inside = ((own < height) & (top + own < count))[:, None] & is_column
    tl.store(out_at + (top + own)[:, None] * width + column[None, :], result, inside)
