"""Reaches the tensors inside dataclasses, tuples and dicts."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

_PLAIN = {type(None), bool, int, float, str}


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """A copy of `first`, in which each tensor is replaced by what `function` makes of it.

    `others` have the same structure, and `function` also gets their tensors from the same place.
    """
    if isinstance(first, Tensor):
        return function(first, *others)
    if type(first) in _PLAIN:
        return first
    if isinstance(first, tuple):
        return tuple(map_tensors(function, *items) for items in zip(first, *others, strict=True))
    if isinstance(first, dict):
        return {k: map_tensors(function, v, *(o[k] for o in others)) for k, v in first.items()}
    if is_dataclass(first) and not isinstance(first, type):
        # `dataclasses.replace` is several times slower, and a recording has millions of these.
        copy = object.__new__(type(first))
        vars(copy).update(map_tensors(function, vars(first), *map(vars, others)))
        return copy
    return first
