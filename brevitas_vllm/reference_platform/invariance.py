"""Makes the torch functions that vLLM's models call batch-invariant, as vLLM does on a GPU."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..numerics.invariance import in_equal_batches

# torch computes these with vector instructions, but a tensor's last values with other code. Which
# values those are depends on the batch.
_ELEMENTWISE = {
    *(functional.silu, functional.gelu, functional.softplus, functional.mish),
    *(torch.sigmoid, torch.tanh, torch.erf, torch.exp),
    *(Tensor.sigmoid, Tensor.tanh, Tensor.erf, Tensor.exp),
}


class BatchInvariantMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        def on(rows: Tensor) -> Tensor:
            result: Tensor = func(rows, *args[1:], **kwargs or {})
            return result

        is_elementwise = func in _ELEMENTWISE
        is_by_rows = (func is functional.linear or is_elementwise) and args and args[0].ndim > 1
        if not (is_by_rows and args[0].numel()):
            return func(*args, **kwargs or {})
        rows = args[0].flatten(0, -2)
        result = torch.stack([*map(on, rows)]) if is_elementwise else in_equal_batches(on, rows)
        return result.unflatten(0, args[0].shape[:-1])
