"""What is done to a layer's input before it is multiplied, and is undone in the weight."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ...numerics.specs import Rotation
from ...numerics.transforms import rotate


def floored_median(squares: Tensor) -> Tensor:
    """The size of a typical column. It stays above zero even if most columns, or all, are zero."""
    return squares.median().clamp_min(1e-8 * squares.max()).clamp_min(1e-30)


def _mean_squares(matrices: Sequence[Tensor]) -> Tensor:
    """For each column, relative to a typical one. Columns that are nearly unused count as small."""
    sums = torch.stack([each.flatten(0, -2).float().square().sum(0) for each in matrices]).sum(0)
    return sums / floored_median(sums) + 0.1


def equalizing_multiplier(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """As in SmoothQuant, each column gets the same relative size in the inputs and the weights."""
    multiplier = (_mean_squares(weights) / _mean_squares(inputs)) ** 0.25
    return multiplier.to(inputs[0].dtype)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    return rotate(torch.eye(size), Rotation(size), torch.ones(1, 1)).to(device)


def transformed(rows: Tensor, multiplier: Tensor | None, rotation: int | None) -> Tensor:
    """In float32. The rotation is orthogonal, so a weight takes it too, and the reciprocal."""
    rows = rows.float() if multiplier is None else rows.float() * multiplier
    if rotation:
        return (rows.reshape(-1, rotation) @ _hadamard(rotation, rows.device)).view(rows.shape)
    return rows
