"""Checks a whole load: that no tensor is damaged, and no parameter is left out.

vLLM turns its own check off for quantized models, and shows a quantization method only one layer
at a time. So the tensors are checked on their way into the model, whichever loader reads them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from ...checkpoint.headers import CheckpointHeaders
from ...checkpoint.reader import check_finite
from ...errors import RefusedError
from ...utils.text import printable
from ..method import served_layers, with_weight_parameters
from ..served_checkpoint import ServedCheckpoint

# A model's `load_weights`. It returns the names of the parameters that it filled, if it knows them.
LoadWeights = Callable[[Iterable[tuple[str, Tensor]]], set[str] | None]
_logger = init_logger("vllm.brevitas")


def _with_probes(
    tensors: Iterable[tuple[str, Tensor]], checkpoint: ServedCheckpoint
) -> Iterator[tuple[str, Tensor]]:
    """Send row-order probes through the model ahead of each quantized layer's tensors.

    A model may reorder only the tensors whose names it knows. So one probe is named `weight`, to
    see what the model means to do, and one is named for each of our tensors, to see what it does.
    """
    waiting = set(checkpoint.manifest.layers)
    for name, tensor in tensors:
        if (owner := name.rpartition(".")[0]) in waiting:
            waiting.remove(owner)
            yield from checkpoint.probes(owner)
        yield name, tensor


def _for_the_model(
    tensors: Iterable[tuple[str, Tensor]], model: nn.Module
) -> Iterator[tuple[str, Tensor]]:
    """The tensors that none of our methods loads directly."""
    methods = (layer.quant_method for layer in served_layers(model))
    direct = {name: load for method in methods for name, load in method.direct_loaders.items()}
    for name, tensor in tensors:
        owner, _, suffix = name.rpartition(".")
        if not (owner in direct and direct[owner](suffix, tensor)):
            yield name, tensor


def _opened(checkpoint: ServedCheckpoint) -> CheckpointHeaders:
    headers = checkpoint.headers()
    for note in headers.unchecked():
        _logger.warning_once("%s", note)
    if keys := headers.edited_keys():
        _logger.warning_once(
            "Serving %s with a config that Brevitas did not evaluate: %s.",
            checkpoint.model,
            printable(", ".join(keys), keep=""),
        )
    return headers


def _checked(
    tensors: Iterable[tuple[str, Tensor]], checkpoint: ServedCheckpoint
) -> Iterator[tuple[str, Tensor]]:
    headers = None
    for name, tensor in tensors:
        # A hub's files are here only once the first tensor is.
        headers = headers or _opened(checkpoint)
        if headers.digests:
            headers.digests.check(name, tensor)
        yield name, check_finite(name, tensor)


def _with_aliases(names: set[str], parameters: Mapping[str, nn.Parameter]) -> set[str]:
    """A parameter can have two names, as a router's has, and a loader reports only one of them."""
    # LoRA wraps a layer after the first load, and a later load may report its earlier name.
    names = names | {name for name in parameters if name.replace(".base_layer.", ".") in names}
    loaded = {id(parameters[name]) for name in names & parameters.keys()}
    return names | {name for name, parameter in parameters.items() if id(parameter) in loaded}


def _marked_float_experts(model: nn.Module) -> dict[str, Tensor]:
    """The first element of each float experts' weight, which is NaN until something is loaded.

    Some models load such weights without reporting them.
    """
    weights = ((name, each) for name, each in model.named_parameters() if each.numel())
    marks = {n: w.data[0, 0, 0] for n, w in weights if n.endswith(("w13_weight", "w2_weight"))}
    return {name: mark.fill_(torch.nan) for name, mark in marks.items()}


def _is_filled(model: nn.Module, name: str, mark: Tensor) -> bool:
    if not mark.is_meta:
        return not mark.isnan()
    # While vLLM reloads a layer, its parameters have no values until all of its tensors have come.
    layer = model.get_submodule(name.rpartition(".")[0])
    return not model.get_parameter(name).is_meta or get_layerwise_info(layer).load_numel > 0


def _derived_after_loading(model: nn.Module) -> set[str]:
    """The parameters that were not there for the first load, as MLA's `W_UV`. No file has them."""
    # LoRA changes a module's path, so a parameter is known by its module and its own name.
    places = {
        f"{path}.{name}".lstrip("."): (id(module), name)
        for path, module in model.named_modules()
        for name, _ in module.named_parameters(recurse=False)
    }
    first = vars(model).setdefault("brevitas_first_parameters", set(places.values()))
    return {name for name, place in places.items() if place not in first}


def _check_all_parameters_are_loaded(model: nn.Module, loaded: set[str], where: str) -> None:
    """This check of vLLM's has one way to fail: it names the parameters that got no tensor."""
    try:
        DefaultModelLoader(LoadConfig()).track_weights_loading(model, loaded, quantized=True)
    except ValueError as error:
        raise RefusedError(f"{where} cannot be served: {error}") from error


def _load(
    model: nn.Module,
    checkpoint: ServedCheckpoint,
    load_weights: LoadWeights,
    parameters: Mapping[str, nn.Parameter],
    tensors: Iterable[tuple[str, Tensor]],
) -> set[str] | None:
    marks = _marked_float_experts(model)
    tensors = _with_probes(_checked(tensors, checkpoint), checkpoint)
    # The probe that is named `weight` needs such a parameter to arrive at.
    with with_weight_parameters(model):
        derived = _derived_after_loading(model)
        loaded = load_weights(_for_the_model(tensors, model))
        if loaded is not None:
            unreported = {name for name, mark in marks.items() if _is_filled(model, name, mark)}
            filled = _with_aliases(loaded | unreported | derived, parameters)
            _check_all_parameters_are_loaded(model, filled, checkpoint.model)
    return loaded


def checked_load_weights(model: Any, checkpoint: ServedCheckpoint) -> LoadWeights:
    """To take the place of the model's own. Make it before a reload, which unties parameters."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return partial(_load, model, checkpoint, model.load_weights, parameters)
