"""Gives a module the values of a newly built one, at the addresses that CUDA graphs have captured.

A graph also keeps its kernels and their arguments, which can depend on the values: whether the
zero-points are whole, or whether two layers share a scale. So all else in the two must be equal.
A module's class may list attributes in `kept_on_reload` that do not come from the checkpoint.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..refusals import REFUSALS

# torch's own attributes of a module, such as its hooks, and its tables of tensors and children.
_BOOKKEEPING = vars(nn.Module()).keys()


def stand_in(layer: nn.Module) -> nn.Module:
    """A copy of the layer. Modules and hooks can be added to it without reaching the layer."""
    other = copy.copy(layer)
    vars(other).update({name: copy.copy(vars(layer)[name]) for name in _BOOKKEEPING})
    return other


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What the value consists of, or None if it can only be compared as a whole."""
    if isinstance(value, nn.Module):
        own = {name: each for name, each in vars(value).items() if name not in _BOOKKEEPING}
        parts = own | value._parameters | value._buffers | value._modules
        kept = getattr(type(value), "kept_on_reload", ())
        return {name: each for name, each in parts.items() if name not in kept}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return {"code": value.__code__, "closure": cells}
    if isinstance(value, Tensor | MethodType | type):
        return None
    return value if isinstance(value, dict) else getattr(value, "__dict__", None)


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class _Pairing:
    """Walks two modules side by side, and collects the new value for each tensor of the old one."""

    def __init__(self, old: nn.Module) -> None:
        # Any other tensor may be shared with other layers, as a cached table is.
        self._owned = {id(tensor) for tensor in (*old.parameters(), *old.buffers())}
        self._seen: set[tuple[int, int]] = set()
        self.pairs: dict[object, tuple[Tensor, Tensor]] = {}

    def _tensors_fit(self, old: Tensor, new: Tensor) -> bool:
        if _layout(old) != _layout(new):
            return False
        if id(old) not in self._owned:
            return torch.equal(old, new)
        # Two tensors that have one address cannot take different values.
        _, first = self.pairs.setdefault((old.data_ptr(), _layout(old)), (old, new))
        return first.data_ptr() == new.data_ptr() or torch.equal(first, new)

    def differences(self, old: Any, new: Any, path: str) -> Iterator[str]:
        if old is new:
            return
        if type(old) is not type(new):
            yield path
        elif (parts := _parts(old)) is None:
            if not (self._tensors_fit(old, new) if isinstance(old, Tensor) else old == new):
                yield path
        elif not hasattr(old, "__dict__") or (id(old), id(new)) not in self._seen:
            self._seen.add((id(old), id(new)))
            others = _parts(new) or {}
            if parts.keys() != others.keys():
                yield path
                return
            for name, part in parts.items():
                yield from self.differences(part, others[name], f"{path}.{name}")


def copy_in_place(old: nn.Module, new: nn.Module, layer_name: str) -> None:
    """Copies parameters and buffers, or refuses and copies nothing."""
    pairing = _Pairing(old)
    if path := next(pairing.differences(old, new, type(old).__name__), None):
        raise REFUSALS["reload-other-kernels"].error(layer_name, path=path)
    for tensor, values in pairing.pairs.values():
        tensor.data.copy_(values)
