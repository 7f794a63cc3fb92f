"""How far a sound engine may be from another quantization method's own library."""

import math

import torch
from torch import Tensor
from torch.nn.functional import linear

from .bounds import (
    RMS_FACTOR,
    Distance,
    OutputBound,
    by_tiles,
    output_bound,
    relative_error,
    unit_roundoff,
)
from .specs import Scheme

# A quantizer in float32 may divide or multiply by a reciprocal, for its scale and for each value.
# This is how far, as a share of a value, all that can move it before it is rounded to a code.
QUANTIZER_ERROR = 8 * 2.0**-24
# Another method's kernel may round a weight's scale and product, and also its zero-point's term or
# else the quantized input.
_METHOD_ROUNDINGS = 3
# Each flipped code has its full error, and columns of a weight that are alike add theirs up.
_FLIP_FACTOR = 1.5


def method_bound(
    x: Tensor, flips: Tensor, weight: Tensor, bias: Tensor | None, ranks: int, *, all_reduced: bool
) -> OutputBound:
    """For another method's layer. An engine's input codes may decode to `flips` more or less."""
    own = output_bound(
        x, weight, bias, Scheme(), ranks, all_reduced=all_reduced, roundings=_METHOD_ROUNDINGS
    )
    # Without a flip, this is still a few roundings of float32, which the bound has already.
    flips = flips * (flips > 4 * QUANTIZER_ERROR * x.abs())
    if not flips.any():
        return own
    worst_case = by_tiles(flips, weight, torch.abs).to(own.worst_case)
    squares = by_tiles(flips.square(), weight, torch.square).to(own.typical)
    typical = own.typical.hypot(squares.sqrt() * (_FLIP_FACTOR / RMS_FACTOR))
    return OutputBound(own.worst_case + worst_case * (1 + 8 * unit_roundoff(x.dtype)), typical)


def experts_spread(
    x: Tensor, flips: Tensor, weight: Tensor, output: Tensor, dtype: torch.dtype
) -> Tensor:
    """The RMS bound of each output of one layer inside a fused kernel. All are in float32."""
    u, u_sum = unit_roundoff(dtype), unit_roundoff(torch.float32)
    share = RMS_FACTOR**2 * (u**2 + x.shape[1] * u_sum**2 / 3)
    # Decoding rounds each operand. The output rounds too, as may a scale that all its terms share.
    inputs = (_FLIP_FACTOR * flips).square() + 2 * share * x.square()
    return (linear(inputs, weight.square()) + 2 * share * output.square()).sqrt()


def compare_all_rows(errors: Tensor, bounds: Tensor) -> Distance:
    """For rows' errors under `experts_spread`. One row may use all of its bound, and many cannot.

    The spread takes each rounding at twice its largest, which is five times its RMS. So a sixth
    of the codes that can flip do, and rows use about a quarter of their bounds, but for scatter.
    """
    shares = (errors / bounds.clamp_min(torch.finfo(bounds.dtype).tiny)).nan_to_num(torch.inf)
    bound = min(1.0, math.sqrt(1 / 6) / _FLIP_FACTOR + 1 / math.sqrt(len(shares)) / 2)
    return Distance(float(shares.square().mean().sqrt()), bound)


def scale_bias(scales: int, dtype: torch.dtype) -> float:
    """The slope that a kernel may have for rounding this many scales, each of a whole operand."""
    return math.sqrt(scales) * unit_roundoff(dtype)


def flip_bias(bound: float) -> float:
    """A flip reverses a code's rounding error, which gives a slope of half its error's square.

    At most about half of the codes that a row's relative `bound` allows for do flip.
    """
    return (bound / _FLIP_FACTOR) ** 2 / 4


def mean_square_error(actual: Tensor, expected: Tensor) -> float:
    """Of the rows' relative errors."""
    return float(relative_error(actual, expected).square().mean().nan_to_num(torch.inf))


def is_only_rounding(mean_square: float, dtype: torch.dtype) -> bool:
    """Whether such an error is no larger than that of rounding the output."""
    return mean_square <= unit_roundoff(dtype) ** 2
