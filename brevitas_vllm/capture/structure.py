"""Finds the layers of a live model that are more than vLLM would build from its config."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from brevitas.graph.equalize import EqualizedModule, RotatedModule
from brevitas.nn import QuantEmbedding
from brevitas.proxy.quant_proxy import QuantProxyFromInjector
from brevitas_examples.common.svd_quant import ErrorCorrectedModule
from torch import nn

from ..errors import RefusedError
from ..format.schema import Bias, Kind
from ..lockstep.rebuild import without_parameters

WRAPPERS = RotatedModule, EqualizedModule, ErrorCorrectedModule


def is_enabled(module: Any) -> bool:
    return isinstance(module, QuantProxyFromInjector) and bool(module.is_quant_enabled)


def unwrap(module: Any) -> list[Any]:
    """The module, what it wraps, and so on down to the layer itself."""
    return [module, *unwrap(module.layer)] if isinstance(module, WRAPPERS) else [module]


@dataclass(frozen=True)
class Found:
    module: Any  # the outermost wrapper, or the layer
    columns: int  # of the input; a rotation may pad it to the weight's width
    kind: Kind = "linear"
    bias: Bias | None = None

    @property
    def core(self) -> Any:
        return unwrap(self.module)[-1]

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


def configured_tensors(model: Any) -> dict[str, Any]:
    """The tensors, without their values, of a model built from this one's config."""
    with torch.random.fork_rng(devices=[]), without_parameters():
        return dict(type(model)(copy.deepcopy(model.config)).state_dict())


def _refuse_stray_quantizers(model: nn.Module, layers: dict[str, Found]) -> None:
    served = {id(child) for found in layers.values() for child in found.core.children()}
    for name, module in model.named_modules():
        if is_enabled(module) and id(module) not in served:
            owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
            raise RefusedError(
                f"{name}: this quantizer belongs to a {owner}. Only those of linear layers and "
                "embeddings can be served, not those of attention or the KV cache. Turn it off."
            )


def find_layers(model: Any) -> dict[str, Found]:
    """By their names in the plain model, which Brevitas' outermost wrappers keep."""
    configured, head = configured_tensors(model), model.get_output_embeddings()
    layers = {}
    for name, module in _candidates(model):
        core = unwrap(module)[-1]
        bias: Bias | None = None
        if getattr(core, "bias", None) is not None:
            bias = "model" if f"{name}.bias" in configured else "added"
        # Bias correction gives every linear layer a bias, and leaves it at zero in float ones.
        corrected = bias == "added" and (core.bias.is_meta or bool(core.bias.any()))
        if module is not core or corrected or any(map(is_enabled, core.children())):
            is_embedding = isinstance(core, QuantEmbedding)
            kind: Kind = "embedding" if is_embedding else "head" if module is head else "linear"
            columns = configured.get(f"{name}.weight", core.weight).shape[1]
            layers[name] = Found(module, columns, kind, bias)
    _refuse_stray_quantizers(model, layers)
    return layers
