"""The CPU kernels' weight layout, and the record that describes a multiplication to their loops.

A panel is 16 rows, interleaved word by word, so that each lane of a vector works on one row.
Nothing is summed across lanes, and a panel is read from its first byte to its last.
"""

import math
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

LANES = 16
# Loops get a dtype at run time, as an index into this tuple, so that one compilation serves all.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def step(bits: int) -> int:
    """Columns in one pass of an inner loop. Shards and groups must be multiples of it."""
    return max(8, 32 // math.gcd(bits, 32))


@cache
def loops() -> ModuleType:
    # Imported lazily, because the portable kernel must run where numba is missing.
    return import_module(f"{__package__}.loops")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def to_panels(matrix: Tensor) -> Tensor:
    """[rows, words] to a flat [panels, words, rows of the panel]."""
    rows, words = matrix.shape
    whole, left = rows - rows % LANES, rows % LANES
    # A last panel with fewer rows is not padded to 16. Its unused lanes read the words that follow,
    # and their results are discarded.
    flat = matrix.new_zeros(rows * words + -rows % LANES)
    panels = matrix[:whole].unflatten(0, (whole // LANES, LANES)).transpose(1, 2)
    flat[: whole * words].view(panels.shape).copy_(panels)
    flat[whole * words : rows * words].view(words, left).copy_(matrix[whole:].T)
    return flat


class MatmulArgs(NamedTuple):
    """Sizes, and addresses of contiguous tensors. An address of 0 stands for None."""

    rows: int
    columns: int
    group_size: int
    groups: int
    skipped: int  # Columns of the first group that belong to earlier ranks.
    mantissa_bits: int  # Of minifloats.
    exponent_bias: int
    dtype: int  # Of the scales and zero-points.
    packed: int
    scale: int
    zero_point: int
    tokens: int  # With 0, the loop writes the decoded weights to `out` instead.
    x: int  # [tokens, columns]: float32 values, or int16 codes.
    terms: int  # With codes: see `Narrowing`.
    out: int  # [tokens, rows] float32; or for weights, [columns, `pitch`].
    pitch: int = 0


class Narrowing(NamedTuple):
    """Arguments of the loop that turns codes into int16, minus the code nearest the zero-point."""

    tokens: int
    columns: int
    lowest: int
    highest: int
    per_token: int  # 0 if all tokens share a scale and a zero-point.
    wide: int  # 1 for codes in float32, and 0 for bfloat16.
    codes: int
    scale: int
    zero_point: int
    narrowed: int  # [tokens + 1, columns]. A last row of ones gives the weight's row sums.
    terms: int  # [tokens, 3] float64: scale, rest of the zero-point, sum of the narrowed codes.


class Quantization(NamedTuple):
    """A `QuantizeArgs` for the compiled loop, with the addresses of its bfloat16 tensors."""

    tokens: int
    columns: int
    group_size: int
    skipped: int
    scale_pitch: int  # 0 if all tokens share their scales.
    x: int
    scale: int
    zero_point: int
    scales: int
    lookup: int
    codes: int
    values: int
