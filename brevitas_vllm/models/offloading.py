"""Reads a model that accelerate has offloaded or spread over devices, without changing it.

An offloaded tensor is on the meta device, and a hook of its module knows where the values are.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..refusals import REFUSALS
from ..utils.patching import replaced_attributes

Module = TypeVar("Module", bound=nn.Module)
_SMALL = 1 << 22  # elements


def _hooks(module: nn.Module) -> Iterator[Any]:
    if hook := vars(module).get("_hf_hook"):
        yield from getattr(hook, "hooks", [hook])


def _offloading_hooks(model: nn.Module) -> Iterator[Any]:
    return (hook for module in model.modules() for hook in _hooks(module) if hook.offload)


def _tensors(module: nn.Module, *, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(recurse=recurse), module.named_buffers(recurse=recurse))


def copy_without_hooks(module: Module, memo: Mapping[int, Any]) -> Module:
    """A deep copy that takes what `memo` has. A hook would bring all offloaded weights along."""
    hooks = {id(vars(each)["_hf_hook"]): None for each in module.modules() if any(_hooks(each))}
    copied = copy.deepcopy(module, {**hooks, **memo})
    for each in copied.modules():
        for name in ("_hf_hook", "_old_forward", "forward") if "_hf_hook" in vars(each) else ():
            vars(each).pop(name, None)
    return copied


class Offloaded:
    """A model's offloaded tensors, if it has any. A forward pass of the model outdates this."""

    def __init__(self, model: nn.Module | None = None) -> None:
        # Each entry holds its tensor, so that no other one can get the same id.
        self._sources: dict[int, tuple[Tensor, str, Any, str]] = {}
        for path, module in model.named_modules() if model is not None else ():
            for hook in (hook for hook in _hooks(module) if getattr(hook, "offload", False)):
                for name, tensor in _tensors(module, recurse=hook.place_submodules):
                    self._sources[id(tensor)] = tensor, path, hook, name

    def read(self, tensor: Tensor, name: str = "A tensor") -> Tensor:
        """The tensor's values. Those from a file are mapped, and take memory only while in use."""
        if not tensor.is_meta:
            return tensor.detach()
        if id(tensor) not in self._sources:
            raise REFUSALS["offloaded"].error(name)
        _, path, hook, own = self._sources[id(tensor)]
        try:
            values: Tensor = hook.weights_map[own]
        except KeyError:
            raise REFUSALS["offloaded"].error(f"{path}.{own}") from None
        return values.detach().to(tensor.dtype)

    def device_of(self, tensor: Tensor) -> torch.device:
        """Where the model computes with the tensor."""
        if not tensor.is_meta or id(tensor) not in self._sources:
            return tensor.device
        device = self._sources[id(tensor)][2].execution_device
        return torch.device("cpu" if device is None else device)

    def is_offloaded_by_a_parent(self, tensor: Tensor) -> bool:
        return id(tensor) in self._sources and bool(self._sources[id(tensor)][2].place_submodules)

    def memo(self, module: nn.Module, path: str = "") -> dict[int, Tensor]:
        """For `copy_without_hooks`: the values of the module's offloaded tensors."""
        found = {}
        for name, tensor in _tensors(module):
            if tensor.is_meta:
                values = self.read(tensor, f"{path}.{name}")
                is_parameter = isinstance(tensor, nn.Parameter)
                found[id(tensor)] = nn.Parameter(values, False) if is_parameter else values
        return found

    def resident(self, module: Module) -> Module:
        """The module itself, or a copy that has its values if it is offloaded."""
        return copy_without_hooks(module, memo) if (memo := self.memo(module)) else module


def offload(
    module: Module, device: torch.device, weights: Mapping[str, Tensor] | None = None
) -> Module:
    """Offload a layer's own parameters, which go to `device` for each call.

    With `weights`, they are dropped, and read from there.
    """
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    if weights is not None:
        # Brevitas' quantizers refer to the same parameters, and would keep their memory.
        for parameter in module.parameters(recurse=False):
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta"), False))
    add_hook_to_module(module, AlignDevicesHook(device, offload=True, weights_map=weights))
    return module


def share_tied_weights(model: Any) -> None:
    """A file has a tied weight under only one of its names, and accelerate looks up both."""
    index = next(_offloading_hooks(model)).weights_map.dataset.index
    for names in model.all_tied_weights_keys.items():
        for stored in [name for name in names if name in index][:1]:
            for name in names:
                index.setdefault(name, {"weight_name": stored, **index[stored]})


def compute_on(model: nn.Module, device: torch.device) -> None:
    """Make a model whose parameters are all offloaded run on `device`."""
    for module in model.modules():
        for hook in _hooks(module):
            hook.execution_device = device
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_meta:
                setattr(module, name, buffer.to(device))


@contextmanager
def reporting_its_device(model: nn.Module) -> Iterator[None]:
    """Makes `self.device` the device that an offloaded model computes on, instead of meta.

    Some models, such as SmolVLM, move their activations to `self.device`.
    """
    from transformers import PreTrainedModel

    hook = next(_offloading_hooks(model))
    modules, of_parameters = set(model.modules()), cast(Any, PreTrainedModel.device).fget

    def device(module: nn.Module) -> torch.device:
        return torch.device(hook.execution_device) if module in modules else of_parameters(module)

    with replaced_attributes(PreTrainedModel, device=property(device)):
        yield


@contextmanager
def holding_small_tensors(model: nn.Module, but: Iterable[nn.Module]) -> Iterator[None]:
    """Keeps norms and their like on the device, where a hook would load them for one call alone.

    Passes that take turns would unload each other's. Some models also read a child's weight.
    """
    skipped = set(but)
    with ExitStack() as undo:
        for module in (module for module in model.modules() if module not in skipped):
            size = sum(tensor.numel() for _, tensor in _tensors(module, recurse=False))
            if size and (size <= _SMALL or module._modules):
                for hook in (hook for hook in _hooks(module) if hook.offload):
                    hook.pre_forward(module)
                    undo.callback(hook.post_forward, module, ())
                    undo.enter_context(replaced_attributes(hook, offload=False))
        yield
