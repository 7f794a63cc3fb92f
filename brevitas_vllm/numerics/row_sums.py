"""Checks a linear layer on all of its rows at a thirtieth of the cost.

The layer is linear, so a weighted sum of its output's rows must be its result for the same weighted
sum of its input's rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from .bounds import Distance, closest, unit_roundoff
from .linear import Evaluation
from .widening import linear_by_tiles, matmul_dtype

ROWS_PER_SUM = 32
# The worst case of making one sum in float32, relative to its size.
SUMMING_ERROR = ROWS_PER_SUM * unit_roundoff(torch.float32)


@dataclass(frozen=True)
class RowSums:
    """Each tensor has a row for each sum, in float32."""

    operand: Tensor  # what the weight multiplies
    unquantized: Tensor  # what a low-rank branch multiplies
    output: Tensor
    size: Tensor  # the root of the sum of the terms' squares, to which rounding is proportional


def row_sums(operand: Tensor, unquantized: Tensor, output: Tensor) -> RowSums:
    """The weights of each sum add up to zero, so that a bias cancels."""
    count, outputs = len(output), output.float()
    sums, sizes = -(-count // ROWS_PER_SUM), outputs.norm(dim=1)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(count))
    # A trained model has rows a thousand times larger than the rest, which would hide those.
    weights = 1 / sizes.clamp_min(max(float(sizes.median()), torch.finfo(output.dtype).tiny))
    # No two rows of a sum have the same weight, since they could then change places unnoticed.
    weights *= 0.5 + order // (2 * sums) / (ROWS_PER_SUM / 2)
    halves = (order % (2 * sums) == torch.arange(2 * sums)[:, None]) * weights
    added, subtracted = (halves / halves.sum(1, keepdim=True)).chunk(2)
    matrix = added - subtracted
    summed = matrix @ operand.float()
    return RowSums(
        summed,
        summed if unquantized is operand else matrix @ unquantized.float(),
        matrix @ outputs,
        (matrix * sizes).norm(dim=1, keepdim=True),
    )


def _times(x: Tensor, weight: Tensor) -> Tensor:
    if matmul_dtype(weight) == torch.float32:
        return linear_by_tiles(x.to(weight.device), weight.detach()).cpu()
    # `x` goes in as two terms of the weight's dtype, so that the weight need not be widened.
    high = x.to(weight)
    terms = linear(torch.cat([high, (x.to(weight.device) - high).to(weight)]), weight)
    return terms.float().cpu().view(2, len(x), -1).sum(0)


def compare_row_sums(
    sums: RowSums, layer: Evaluation, columns: slice, outputs: Tensor, bound: float
) -> Distance:
    """`columns` and `outputs` are one rank's. `bound` is that on the relative error of a row."""
    expected = _times(sums.operand, layer.weight[:, columns])
    if branch := layer.low_rank:
        expected += _times(_times(sums.unquantized, branch.down[:, columns]), branch.up)
    size = sums.size[:, 0].clamp_min(torch.finfo(layer.weight.dtype).tiny * len(outputs) ** 0.5)
    errors = (sums.output - expected[:, outputs]).norm(dim=1) / size
    return closest(errors, errors.new_tensor(bound + SUMMING_ERROR))
