"""Finds the layers of a live model that Brevitas has quantized, wrapped or given a bias."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from brevitas.graph.equalize import EqualizedModule, RotatedModule
from brevitas.nn import QuantEmbedding
from brevitas.proxy.quant_proxy import QuantProxyFromInjector
from brevitas_examples.common.svd_quant import ErrorCorrectedModule
from torch import nn

from ...checkpoint.schema import Bias, Kind
from ...models.architectures import architecture_of, head_of
from ...models.building import weight_shape, without_parameters
from ...models.names import rename
from ...models.offloading import Offloaded
from ...models.preparation import as_stored, replace_modules
from ...refusals import REFUSALS
from .attention_modules import QuantAttention, quant_attention

WRAPPERS = RotatedModule, EqualizedModule, ErrorCorrectedModule


def is_enabled(module: Any) -> bool:
    return isinstance(module, QuantProxyFromInjector) and bool(module.is_quant_enabled)


def unwrap(module: Any) -> list[Any]:
    """The module, what it wraps, and so on down to the layer itself."""
    return [module, *unwrap(module.layer)] if isinstance(module, WRAPPERS) else [module]


@dataclass(frozen=True)
class QuantModule:
    module: Any  # the outermost wrapper, or the layer
    in_features: int  # before a rotation pads the input to the weight's width
    kind: Kind = "linear"
    bias: Bias | None = None
    path: str = ""  # in the live model
    offloaded: Offloaded = field(default_factory=Offloaded)

    @property
    def core(self) -> Any:
        return unwrap(self.module)[-1]

    @property
    def device(self) -> torch.device:
        return self.offloaded.device_of(self.core.weight)

    @property
    def transforms(self) -> list[Any]:
        return [m for m in unwrap(self.module) if isinstance(m, RotatedModule | EqualizedModule)]

    @property
    def correction(self) -> Any:
        """The low-rank branch directly around the layer, or None."""
        innermost = unwrap(self.module)[-2:][0]
        return innermost.correction if isinstance(innermost, ErrorCorrectedModule) else None


def _candidates(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if isinstance(unwrap(child)[-1], nn.Linear | QuantEmbedding):
            yield prefix + name, child
        else:
            yield from _candidates(child, f"{prefix}{name}.")


def _refuse_stray_quantizers(
    model: nn.Module, layers: dict[str, QuantModule], attention: list[QuantAttention]
) -> None:
    served = {
        id(child) for quant_module in layers.values() for child in quant_module.core.children()
    }
    served |= {id(x.act_quant) for each in attention for x in each.quantizers.values()}
    for name, module in model.named_modules():
        if is_enabled(module) and id(module) not in served:
            raise REFUSALS["stray-quantizer"].error(name)


class QuantModel:
    """A live model with its quantized `layers`, and the modules that its config would build."""

    def __init__(self, model: Any) -> None:
        self.model, self.head, self.offloaded = model, head_of(model), Offloaded(model)
        self.architecture = architecture_of(model.config.model_type)
        self._rules = self.architecture.stored.rules(model.config.to_dict())
        with without_parameters():
            configured = replace_modules(type(model)(copy.deepcopy(model.config)), as_stored)
        self.configured: dict[str, Any] = dict(configured.named_modules(remove_duplicate=False))
        modules, attention = dict(self._find()), list(quant_attention(model))
        _refuse_stray_quantizers(model, modules, attention)
        # The keys are the layers' names in the checkpoint.
        self.layers = {name: f for path, f in modules.items() if (name := self.stored_name(path))}
        self.attention = {name: x for x in attention if (name := self.stored_name(x.path))}

    def stored_name(self, path: str) -> str | None:
        """The checkpoint's name for a module or tensor, or None if it is left out."""
        return rename(path, self._rules)

    def has_bias(self, path: str) -> bool:
        return getattr(self.configured.get(path), "bias", None) is not None

    def _find(self) -> Iterator[tuple[str, QuantModule]]:
        """Yields paths and layers. If Brevitas wraps a layer, the wrapper takes its path."""
        for path, module in _candidates(self.model):
            core = unwrap(module)[-1]
            bias: Bias | None = None
            if getattr(core, "bias", None) is not None:
                bias = "model" if self.has_bias(path) else "added"
            # Bias correction gives every linear layer a bias, and leaves it at zero in float ones.
            corrected = bias == "added" and bool(self.offloaded.read(core.bias, path).any())
            if module is not core or corrected or any(map(is_enabled, core.children())):
                kind: Kind = "head" if module is self.head else "linear"
                kind = "embedding" if isinstance(core, QuantEmbedding) else kind
                columns = weight_shape(self.configured.get(path, core))[1]
                yield path, QuantModule(module, columns, kind, bias, path, self.offloaded)
