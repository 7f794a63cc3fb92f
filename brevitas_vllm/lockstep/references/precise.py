"""Makes a transformers model compute in a wide dtype throughout, and notes what it computes."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from ...numerics.widening import linear_by_tiles
from ..ops import ATTENTION, OP_OF_FUNCTION, RESIDUAL, Op

_OPS = "brevitas_ops"


def precise_dtype(served: torch.dtype) -> torch.dtype:
    """One whose own rounding is thousands of times smaller."""
    return torch.float32 if served.itemsize == 2 else torch.float64


def ops_behind(*values: Any) -> frozenset[Op]:
    """The ops that have led to these tensors, since the last values that were the engine's."""
    parts = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return frozenset().union(*(vars(x).get(_OPS, ()) for x in parts if isinstance(x, Tensor)))


def set_ops_behind(tensor: Tensor, ops: frozenset[Op] = frozenset()) -> Tensor:
    vars(tensor)[_OPS] = ops
    return tensor


def outside_precise_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """For our own code that the model calls, in which float32 must stay float32."""

    def call(*args: Any) -> Any:
        # Brevitas' tensors need `__torch_function__` too, so only our own mode is turned off.
        is_on = isinstance(_get_current_function_mode(), PreciseMode)
        with _pop_mode_temporarily() if is_on else nullcontext():
            return function(*args)

    return call


class PreciseMode(TorchFunctionMode):
    """Turns casts to float32 into casts to `dtype`, and marks each result with the ops behind it.

    transformers casts to float32 inside norms and softmax to gain precision, which in float64 would
    lose it. Weights that are too large to hold in `dtype` may stay narrow, and are widened on use.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def _compute(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def widen(value: Any) -> Any:
            return self._dtype if value is torch.float32 else value

        if func is embedding:
            return func(*args, **kwargs).to(self._dtype)
        if func is linear and args[1].dtype != self._dtype:
            return linear_by_tiles(args[0].to(self._dtype), *args[1:], **kwargs)
        if func is Tensor.float:
            return args[0].to(self._dtype)
        return func(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()})

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, name = self._compute(func, *args, **kwargs or {}), getattr(func, "__name__", "")
        made = args[:1] if name == "__setitem__" else result
        for each in made if isinstance(made, tuple) else [made]:
            if isinstance(each, Tensor) and (each.is_floating_point() or each.is_complex()):
                ops, op = ops_behind(*args, *(kwargs or {}).values()), OP_OF_FUNCTION.get(name)
                # A router's softmax has fewer dimensions, and adding a constant is no residual sum.
                is_other = op is ATTENTION and each.ndim != 4
                is_other |= op is RESIDUAL and not all(isinstance(x, Tensor) for x in args)
                set_ops_behind(each, ops | {op} if op and not is_other else ops)
        return result
