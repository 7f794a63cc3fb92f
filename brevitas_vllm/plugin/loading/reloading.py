"""Replaces the weights of a running model with those of a checkpoint with the same config.

vLLM reloads the float layers itself. It would count a layer of ours as loaded before any tensor has
come, since its parameters are empty. So ours are hidden from it, and loaded as on the first load.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.utils.torch_utils import set_default_torch_dtype

from ...utils.patching import replaced_attributes
from ...vllm_compat.contracts.running import LARGEST_RELOAD, LORA_NAME_PREFIX
from ..attention.quantizers import AttentionQuantizers
from ..method import BrevitasMethod
from ..served_checkpoint import ServedCheckpoint
from .checked_load import checked_load_weights


class Reloadable(Protocol):
    """For each layer with a module `brevitas`: its method if that is ours, or else that module."""

    def reload(self, layer: Any) -> None:
        """Called once the served checkpoint is the new one, and the model has had its tensors.

        It writes into the layer's own tensors, as `copy_in_place` does, or it raises.
        """


def _reloadable(layer: Any) -> Reloadable:
    method = getattr(layer, "quant_method", None)
    return method if isinstance(method, BrevitasMethod) else layer.brevitas


def _counted_by_vllm(layers: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """vLLM lends a reload the KV cache's memory if its largest layer needs it. Ours are hidden."""
    theirs = LARGEST_RELOAD.get()
    sizes = [sum(x.nbytes for x in (*layer.parameters(), *layer.buffers())) for layer in layers]
    return LARGEST_RELOAD.replaced(lambda model: max([theirs(model), *sizes]))


class Reload:
    """One reload. After a failure, `has_begun` says whether any weight may have changed."""

    def __init__(self, model: nn.Module, checkpoint: ServedCheckpoint, dtype: torch.dtype) -> None:
        self._model, self._checkpoint, self._dtype = model, checkpoint, dtype
        self._load_weights = checked_load_weights(model, checkpoint)
        self._layers = {x: _reloadable(x) for x in model.modules() if "brevitas" in x._modules}
        self._methods = [x for x in self._layers.values() if isinstance(x, BrevitasMethod)]
        self.has_begun = False

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str] | None:
        for method in self._methods:
            method.restart_loading()
        with ExitStack() as undo:
            for module in self._model.modules():
                if isinstance(module, RoutedExperts) and LORA_NAME_PREFIX.holds():
                    undo.enter_context(LORA_NAME_PREFIX.replaced("", module))
            loaded = self._load_weights(tensors)
        # This must come before vLLM finishes, since MLA then reads the weight of one of our layers.
        with set_default_torch_dtype(self._dtype), torch.no_grad():
            for layer, reloadable in self._layers.items():
                reloadable.reload(layer)
        return loaded

    def run(self, path: str, revision: str | None, vllm_reload: Callable[[], None]) -> None:
        new = self._checkpoint.replacement(path, revision)
        for layer in self._layers.values():
            if isinstance(layer, AttentionQuantizers):
                layer.check_reload(new.read_extras)
        ours = {module for layer in self._layers for module in layer.modules()}
        all_modules, errors, undo = self._model.modules, [], ExitStack()

        def float_modules() -> Iterable[nn.Module]:
            return (module for module in all_modules() if module not in ours)

        def load_weights(tensors: Iterable[tuple[str, Tensor]]) -> set[str] | None:
            self.has_begun, loaded = True, None
            self._checkpoint.replace_files(path, revision)
            try:
                with replaced_attributes(self._model, modules=all_modules):
                    loaded = self._load(tensors)
            except Exception as error:
                # vLLM must still finish. It would otherwise keep tensors for the next reload.
                errors.append(error)
            # In its direct mode, vLLM goes on to process every layer as after a first load.
            for method in self._methods:
                skip = replaced_attributes(method, process_weights_after_loading=lambda layer: None)
                undo.enter_context(skip)
            return loaded

        replacements = {"load_weights": load_weights, "modules": float_modules}
        try:
            with (
                _counted_by_vllm(self._layers),
                undo,
                replaced_attributes(self._model, **replacements),
            ):
                vllm_reload()
        finally:
            if errors:
                raise errors[0]
