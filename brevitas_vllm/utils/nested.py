"""Reaches the tensors inside dataclasses, tuples and dicts."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """A copy of `first`, in which each tensor is replaced by what `function` makes of it.

    `others` have the same structure, and `function` also gets their tensors from the same place.
    """
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, tuple):
        return tuple(map_tensors(function, *items) for items in zip(first, *others, strict=True))
    if isinstance(first, dict):
        return {k: map_tensors(function, v, *(o[k] for o in others)) for k, v in first.items()}
    if is_dataclass(first) and not isinstance(first, type):
        return replace(first, **map_tensors(function, vars(first), *map(vars, others)))
    return first
