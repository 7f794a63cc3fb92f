"""Makes a transformers model compute in float64 throughout."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

_WEIGHTS_PER_TILE = 1 << 20


def linear_by_tiles(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Widens the weight a tile at a time, into one buffer: the allocator would keep new ones."""
    rows, x = _WEIGHTS_PER_TILE // weight.shape[1] + 1, x.double()
    output, tile = x.new_empty(*x.shape[:-1], len(weight)), x.new_empty(weight[:rows].shape)
    for columns, part in zip(output.split(rows, -1), weight.split(rows), strict=True):
        columns.copy_(linear(x, tile[: len(part)].copy_(part)))
    return output if bias is None else output + bias


def outside_float64_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """For our own code that the model calls, in which float32 must stay float32."""

    def call(*args: Any) -> Any:
        # Brevitas' tensors need `__torch_function__` too, so only our own mode is turned off.
        is_on = isinstance(_get_current_function_mode(), Float64Mode)
        with _pop_mode_temporarily() if is_on else nullcontext():
            return function(*args)

    return call


class Float64Mode(TorchFunctionMode):
    """Turns casts to float32 into casts to float64.

    transformers casts to float32 inside norms and softmax to gain precision, which here would lose
    it. Weights that are too large to hold in float64 may stay narrow, and are widened on use.
    """

    # This is set at each attention, and whoever reads it may clear it.
    has_attended = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        is_softmax = getattr(func, "__name__", "") == "softmax"
        # Scores are [batch, heads, queries, keys], unlike a router's.
        self.has_attended |= func is scaled_dot_product_attention or (
            is_softmax and args[0].ndim == 4
        )
        if func is embedding:
            return func(*args, **(kwargs or {})).double()
        if func is linear and args[1].dtype != torch.float64:
            return linear_by_tiles(*args, **(kwargs or {}))
        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})
