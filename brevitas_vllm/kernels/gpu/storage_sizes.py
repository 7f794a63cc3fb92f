"""On ROCm, Triton compiles a program anew for each set of its pointers whose storage exceeds 2 GB.

A KV cache, a stack of experts or a large batch's output can exceed that, and a probe's tensors do
not. So our launches have just two forms, with all storages small or all taken to be large, and a
probe runs both.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

LARGE_BYTES = 1 << 31
_probing_large = ContextVar("probing_large", default=False)


def matter() -> bool:
    return bool(torch.version.hip)


def _taken_as_large(tensor: Tensor) -> Tensor:
    """Triton asks this method, if a tensor has it, in place of the storage."""
    alias = tensor.detach()
    vars(alias)["ptr_range"] = lambda: LARGE_BYTES
    return alias


def all_alike(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """A launch's arguments, such that Triton takes all their storages for large, or none."""
    if not matter():
        return arguments
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    sizes = (x.untyped_storage().nbytes() for x in tensors.values())
    if not _probing_large.get() and max(sizes) < LARGE_BYTES:
        return arguments
    return {**arguments, **{name: _taken_as_large(x) for name, x in tensors.items()}}


def fault_with_either(probe: Callable[[], str | None]) -> str | None:
    if (fault := probe()) or not matter():
        return fault
    token = _probing_large.set(True)
    try:
        fault = probe()
    finally:
        _probing_large.reset(token)
    return fault and f"compiled for storage above 2 GB, {fault}"
