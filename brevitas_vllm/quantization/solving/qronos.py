"""Qronos: rounds a weight so that the quantized model's layer gives the float model's output.

It minimizes |X W' - Y Q'|, where X is the layer's input in the float model and Y is that in the
quantized one. A least-squares step first moves W to the best float weight for Y. GPTQ then rounds
that a column at a time, and corrects each column's error in the columns that remain.

Brevitas' own loops quantize the whole matrix again for each column, and run the model again for
each layer, which is why we solve this here.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..presets import WeightFormat
from .scales import Scales, rounded
from .transforms import floored_median

_BLOCK = 128
# Shares of a column's own mean square: a constant one, and one times the columns for each token.
_DAMPING, _DAMPING_FOR_FEW_TOKENS = 0.1, 0.5
_DAMPING_OF_UNUSED_COLUMNS = 0.05  # a share of the median column's mean square


@dataclass(frozen=True)
class Curvature:
    """What the solver needs to know of a layer's inputs. Layers with one input share it."""

    order: Tensor  # of the columns, by falling mean square
    # In that order, the upper triangular U for which U'U is the inverse of the damped Y'Y.
    factor: Tensor
    mean_square: Tensor  # of each column, damped
    drift: Tensor | None  # (X - Y)'Y

    @property
    def importance(self) -> Tensor:
        """For each column, the loss per squared error that the later columns cannot correct."""
        return self.factor.diagonal().pow(-2)[self.order.argsort()]


def curvature_of(batches: Iterable[tuple[Tensor, Tensor | None]]) -> Curvature:
    """Each batch has Y and, if it is known, X, with the columns in the last dimension."""
    hessian, drift, tokens = None, None, 0
    for y, x in batches:
        y = y.flatten(0, -2).float()
        tokens += len(y)
        hessian = y.T @ y if hessian is None else hessian.addmm_(y.T, y)
        if x is not None:
            change = (x.flatten(0, -2) - y).T
            drift = change @ y if drift is None else drift.addmm_(change, y)
    assert hessian is not None
    diagonal = hessian.div_(tokens).diagonal()
    if not all(each.sum().isfinite() for each in (hessian, drift) if each is not None):
        raise FloatingPointError
    # A few columns are often thousands of times larger than the rest, so each is damped by a share
    # of its own size. The fewer tokens there are, the less their correlations can be trusted.
    damping = _DAMPING + _DAMPING_FOR_FEW_TOKENS * len(hessian) / tokens
    diagonal.add_(damping * diagonal + _DAMPING_OF_UNUSED_COLUMNS * floored_median(diagonal))
    mean_square, order = diagonal.clone(), diagonal.argsort(descending=True, stable=True)
    # The Cholesky factor in the reverse order, reversed again, is the inverse of U.
    backwards = order.flip(0)
    hessian = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).flip(0, 1)
    identity = torch.eye(len(order), device=order.device)
    factor = torch.linalg.solve_triangular(hessian, identity, upper=True)
    return Curvature(order, factor, mean_square, None if drift is None else drift.div_(tokens))


def corrected_for_drift(weight: Tensor, curvature: Curvature) -> Tensor:
    """The float weight that best gives the float model's output from the quantized one's input."""
    if curvature.drift is None:
        return weight
    order, factor = curvature.order, curvature.factor
    step = (weight @ curvature.drift)[:, order] @ factor.T @ factor
    return weight + step[:, order.argsort()]


def round_by_gptq(
    weight: Tensor, form: WeightFormat, scales: Scales, curvature: Curvature
) -> Tensor:
    """Each column keeps the scales of its own group, so the order need not be stored."""
    order, factor = curvature.order, curvature.factor
    columns, shares = weight.T[order].contiguous(), factor / factor.diagonal()[:, None]
    groups = (order // (form.group_size or len(order))).tolist()
    scale = scales.scale[..., 0].T.contiguous()
    zero_point = None if scales.zero_point is None else scales.zero_point[..., 0].T.contiguous()
    for start in range(0, len(columns), _BLOCK):
        block, later = columns[start : start + _BLOCK], columns[start + _BLOCK :]
        within = shares[start : start + _BLOCK, start : start + _BLOCK].T.contiguous()
        errors = torch.empty_like(block)
        for at, (column, group) in enumerate(zip(block, groups[start:], strict=False)):
            wanted = column.addmv(errors[:at].T, within[at, :at], alpha=-1)
            own_zero_point = None if zero_point is None else zero_point[group]
            column.copy_(rounded(wanted, form.element, scale[group], own_zero_point))
            torch.sub(wanted, column, out=errors[at])
        later.addmm_(shares[start : start + _BLOCK, start + _BLOCK :].T, errors, alpha=-1)
    return columns[order.argsort()].T
