"""A module that is quicker to call, for those that run in every layer of every step."""

from typing import Any

from torch import nn


class LeanModule(nn.Module):
    """Calls `forward` directly unless it has forward hooks of its own, or has been compiled.

    torch's own call costs as much as the arithmetic of a small layer. For the same reason,
    `forward` reads `_buffers` and `_modules`, which are several times quicker than attributes.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._forward_hooks or self._forward_pre_hooks or self._compiled_call_impl:
            return super().__call__(*args, **kwargs)
        return self.forward(*args, **kwargs)
