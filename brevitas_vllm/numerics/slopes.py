"""Tests an op's errors for a slope. Rounding is noise, and most faults are not.

The slope is the least-squares coefficient of the error on a direction. For a gain, the direction
is the expected output. For a wrong parameter, it is the output's derivative by that parameter.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .bounds import Distance, unit_roundoff
from .specs import Scheme

# With fewer rows, their scatter says too little about the slope's own error.
_FEWEST_ROWS = 8
_STANDARD_ERRORS = 8.0
# Rounding to nearest is almost unbiased, but the rest does not shrink with more rows. Trained
# models show up to a twentieth of a rounding.
_BIAS_IN_ROUNDINGS = 1 / 8
# An exponential or a reciprocal root in float32 may be off by a few roundings, all to one side.
_BIAS_IN_FLOAT32 = 32
# A tensor core cuts its float32 sum off, toward zero, after each group of this many terms.
_TERMS_PER_TRUNCATION = 8
# Each rounding toward zero loses about 0.7 of the unit roundoff, and an op has up to four.
_TOWARD_ZERO = -3.0, -0.5


@dataclass(frozen=True)
class Slope(Distance):
    """`by_row` has each row's own slope, as a share of the bound and in the sign of the whole."""

    is_negative: bool = False

    def __str__(self) -> str:
        sign = "-" if self.is_negative else "+"
        return f"{sign}{100 * self.error:.3g}%, bound {100 * self.bound:.3g}%"

    def fits_rounding_toward_zero(self, dtype: torch.dtype) -> bool:
        lowest, highest = _TOWARD_ZERO
        return self.is_negative and lowest <= -self.error / unit_roundoff(dtype) <= highest


@dataclass(frozen=True)
class SlopeSums:
    """The first dimension has the sums of error times direction, and of the direction squared."""

    by_row: Tensor
    by_column: Tensor
    size: float  # the sum of the expected output squared

    def __add__(self, other: "SlopeSums") -> "SlopeSums":
        by_row = torch.cat([self.by_row, other.by_row], 1)
        return SlopeSums(by_row, self.by_column + other.by_column, self.size + other.size)

    @property
    def slope(self) -> float:
        products, squares = self.by_row.sum(1).tolist()
        return float(products / squares) if squares else 0.0

    @property
    def standard_error(self) -> float:
        """A row's errors may share a rounded factor, and a column's a rounded weight."""
        sums = torch.cat([self.by_row, self.by_column], 1)
        return float((sums[0] - self.slope * sums[1]).square().sum().sqrt() / self.by_row[1].sum())


def slope_sums(actual: Tensor, expected: Tensor, direction: Tensor | None = None) -> SlopeSums:
    """All are [rows, columns]. Each element is weighed by the size of its own rounding step."""
    wide = torch.float64 if torch.float64 in (actual.dtype, expected.dtype) else torch.float32
    tiny = max(torch.finfo(actual.dtype).tiny, torch.finfo(torch.float32).tiny)
    expected = expected.to(wide)
    # The error of an element near zero is that of the larger terms that gave it.
    steps = expected.hypot(expected.abs().mean(1, keepdim=True).clamp_min(tiny))
    # A value that is not finite fails the comparison of its row.
    errors, sizes = (x.div(steps).nan_to_num_(0, 0, 0) for x in (actual - expected, expected))
    along = sizes if direction is None else direction.div(steps).nan_to_num_(0, 0, 0)
    terms = torch.stack([errors * along, along.square()])
    return SlopeSums(terms.sum(2).double(), terms.sum(1).double(), float(sizes.square().sum()))


def compare_slope(
    sums: SlopeSums, dtype: torch.dtype, terms: int, allowance: float = 0.0
) -> Slope | None:
    """`terms` is the length of the op's longest sum, and `allowance` any bias that it may have.

    Returns None if there is too little to test.
    """
    products, squares = sums.by_row
    if int(squares.count_nonzero()) < _FEWEST_ROWS:
        return None
    in_float32 = _BIAS_IN_FLOAT32 + terms / _TERMS_PER_TRUNCATION
    bias = _BIAS_IN_ROUNDINGS * unit_roundoff(dtype) + in_float32 * unit_roundoff(torch.float32)
    # That bias is a gain. On another direction it shows at most in the ratio of their lengths.
    bias *= math.sqrt(sums.size / float(squares.sum()))
    bound, slope = bias + allowance + _STANDARD_ERRORS * sums.standard_error, sums.slope
    # A row with a short direction has a large slope by chance.
    by_row = products / squares.clamp_min(squares.mean()) / math.copysign(bound, slope)
    return Slope(abs(slope), bound, by_row, slope < 0)


def decoding_bias(scheme: Scheme, dtype: torch.dtype) -> float:
    """The slope that a kernel may have for skipping Brevitas' rounding of code times scale.

    Under one scale for a whole tensor there are few such products, so their errors do not cancel.
    """
    specs = (spec for spec in (scheme.weight, scheme.input) if spec)
    return unit_roundoff(dtype) * sum(spec.granularity == "tensor" for spec in specs)
