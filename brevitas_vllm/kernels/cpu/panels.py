"""The CPU kernels' weight layout, and the records that describe a call to their loops.

A panel is 16 or 32 rows, interleaved word by word, so that each lane of a vector works on one row.
Nothing is summed across lanes, and a panel is read from its first byte to its last.
"""

import math
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

# Loops get a dtype at run time, as an index into this tuple, so that one compilation serves all.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# For each kind of dot product, the columns in a word of the input. A word has 32 bits.
COLUMNS_PER_WORD = {"float32": 1, "bfloat16": 2, "int16": 2, "int8": 4}
# The loops copy the input to [spans, tokens, `SPAN_WORDS`], so that they read it in order.
SPAN_WORDS = 128
SPAN_BYTES = 4 * SPAN_WORDS
# Up to this many tokens, weights are decoded in registers. For more, they go through a buffer.
FEW_TOKENS = 2
# AMX takes this many tokens and words at once. Spare tokens read what follows, and are discarded.
AMX_ROWS = 16
# The float64 numbers that an integer loop keeps for each token.
TERMS = 4
# The loops over rows of bfloat16 take this many columns at a time. A row must be a multiple.
ROW_STEP = 16
# The attention loop keeps its queries and sums on the stack, in room for heads of this size.
LARGEST_HEAD = 512


def step(bits: int) -> int:
    """Columns in one pass of an inner loop. Shards and groups must be multiples of it."""
    return max(8, 32 // math.gcd(bits, 32))


def span_room(dot: str, tokens: int, columns: int) -> int:
    """The bytes that a matmul loop needs at `MatmulArgs.spans`."""
    spans = -(-columns // (SPAN_WORDS * COLUMNS_PER_WORD[dot]))
    return (tokens + 1) * (spans * SPAN_BYTES + 8 * TERMS) + AMX_ROWS * SPAN_BYTES


@cache
def loops() -> ModuleType:
    # Imported lazily, because the portable kernel must run where numba is missing.
    return import_module(f"{__package__}.loops")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def to_panels(matrix: Tensor) -> Tensor:
    """[rows, words] to a flat [panels, words, rows of the panel]."""
    (rows, words), lanes = matrix.shape, loops().LANES
    whole, left = rows - rows % lanes, rows % lanes
    # A last panel with fewer rows is not padded. Its unused lanes read the words that follow, and
    # their results are discarded.
    flat = matrix.new_zeros(rows * words + -rows % lanes)
    panels = matrix[:whole].unflatten(0, (whole // lanes, lanes)).transpose(1, 2)
    flat[: whole * words].view(panels.shape).copy_(panels)
    flat[whole * words : rows * words].view(words, left).copy_(matrix[whole:].T)
    return flat


class MatmulArgs(NamedTuple):
    """Sizes, and addresses of contiguous tensors. An address of 0 stands for None.

    A call passes these as a plain tuple, which is several times quicker to make.
    """

    # These depend only on the layer.
    rows: int
    columns: int
    bits: int
    group_size: int
    groups: int
    skipped: int  # Columns of the first group that belong to earlier ranks.
    dtype: int  # Of the scales, zero-points and bias.
    # For an integer loop, these make the weight's codes unsigned and the input's signed.
    weight_offset: int
    x_offset: int
    # A float loop takes the loop for the weight's format, and what that needs to know of it.
    decode: int
    mantissa_bits: int
    exponent_bias: int
    table: int
    # These change from call to call.
    packed: int
    scale: int
    zero_point: int
    tokens: int
    wide: int  # 1 if `x` and `out` are float32, and 0 if they are bfloat16.
    x: int  # [tokens, columns]: values, or for an integer loop, codes.
    spans: int  # Room for the copy of `x`, and for an integer loop's terms.
    bias: int
    out: int  # [tokens, rows]
    x_scale: int
    wide_scale: int
    x_zero_point: int  # In the dtype of `x`.
    per_token: int  # 0 if all tokens share a scale and a zero-point.


class QuantizeArgs(NamedTuple):
    """Sizes, and addresses of contiguous bfloat16 tensors."""

    columns: int
    group_size: int
    skipped: int
    scales: int  # With this lookup table, the loop finds each absolute maximum and writes `scale`.
    lookup: int
    tokens: int
    scale_pitch: int  # 0 if all tokens share their scales.
    x: int
    scale: int
    zero_point: int
    global_scale: int  # With this, `scales` has three rows.
    global_pitch: int  # 0 if all tokens share it.
    codes: int
    values: int


class FloatLinearArgs(NamedTuple):
    """Sizes, and addresses of contiguous tensors. `x` is float32, and the others are bfloat16."""

    tokens: int
    rows: int
    columns: int
    x: int
    weight: int
    bias: int
    out: int


class NormArgs(NamedTuple):
    """Sizes, and addresses of contiguous bfloat16 tensors."""

    rows: int
    columns: int
    eps: int  # The bits of a float64.
    x: int
    residual: int
    weight: int
    out: int
    sum: int  # Of `x` and the residual, if there is one.


class AttentionArgs(NamedTuple):
    """Sizes, strides in elements, and addresses. The tensors of values are bfloat16."""

    requests: int
    heads: int
    kv_heads: int
    size: int
    window: int  # 0 for none.
    scale: int  # The bits of a float64.
    query: int
    query_stride: int
    key: int  # 0 if the cache already has this step's keys and values.
    key_stride: int
    value: int
    value_stride: int
    out: int
    cache: int
    blocks: int
    block_size: int
    block_stride: int
    head_stride: int
    slot_stride: int
    slots: int  # int64 [requests]
    lengths: int  # int32 [requests]
    table: int  # int32 [requests, table_width]
    table_width: int
