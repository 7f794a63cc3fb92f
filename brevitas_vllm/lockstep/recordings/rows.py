"""Picks, joins and compares the rows of recorded calls.

In a call, each tensor of two or more dimensions has a row for each token, or one row for all.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...numerics.bounds import Distance, exactly
from ...utils.nested import map_tensors


def take_rows(call: Any, index: Tensor | slice) -> Any:
    """A tensor `index` must ascend, so that one of full length means every row in its place."""
    count = len(call.output)
    is_all = isinstance(index, Tensor) and len(index) == count

    def take(x: Tensor) -> Tensor:
        if x.ndim < 2 or (is_all and len(x) == count):
            return x
        return x.expand(count, *x.shape[1:])[index]

    return map_tensors(take, call)


def join_rows(calls: Sequence[Any]) -> Any:
    """One call with the rows of all. They must come from `take_rows`, so that no row is shared."""
    return map_tensors(lambda *xs: torch.cat(xs) if xs[0].ndim > 1 else xs[0], *calls)


def compare_exactly(actual: Tensor | None, expected: Tensor | None, rows: int) -> Distance:
    """Counts the elements that differ. NaN equals NaN, since Brevitas can produce it too."""
    if actual is None or expected is None:
        return exactly(torch.full([rows], actual is not expected))
    if actual.shape[1:] != expected.shape[1:] or not {len(actual), len(expected)} <= {1, rows}:
        return exactly(torch.ones(rows))
    a, b = actual.cpu(), expected.cpu()
    return exactly(((a != b) & ~(a.isnan() & b.isnan())).sum(1).expand(rows))
