"""Multiplying by a narrow weight in a wider dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_WEIGHTS_PER_TILE = 1 << 20


def matmul_dtype(x: Tensor) -> torch.dtype:
    """What to multiply `x` in. float16 could overflow, and some CPUs only emulate bfloat16."""
    is_native = not x.is_cpu or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return x.dtype if x.dtype == torch.bfloat16 and is_native else torch.float32


def linear_by_tiles(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Widens the weight a tile at a time, into one buffer: the allocator would keep new ones."""
    rows = _WEIGHTS_PER_TILE // weight.shape[1] + 1
    output, tile = x.new_empty(*x.shape[:-1], len(weight)), x.new_empty(weight[:rows].shape)
    for columns, part in zip(output.split(rows, -1), weight.split(rows), strict=True):
        columns.copy_(linear(x, tile[: len(part)].copy_(part)))
    return output if bias is None else output + bias


def linear_with(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Multiplies in float32 on a CPU that would emulate 16 bits, which is several times slower.

    Either way the sums are in float32, and are rounded once.
    """
    dtype = matmul_dtype(weight) if weight.is_cpu and weight.itemsize == 2 else weight.dtype
    wide = weight.to(dtype), None if bias is None else bias.to(dtype)
    return lambda x: linear(x.to(dtype), *wide).to(x.dtype)


class WideningLinears(TorchFunctionMode):
    """Runs each linear layer of a model through `linear_with`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not linear or kwargs or set(types) - {Tensor}:
            return func(*args, **kwargs or {})
        return linear_with(*args[1:])(args[0])
