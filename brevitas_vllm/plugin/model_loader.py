"""Checks a whole load: that no tensor is damaged, and no layer or parameter is left out.

vLLM turns its own check off for quantized models, and shows a quantization method only one layer
at a time. So `DefaultModelLoader.load_weights` is wrapped. That happens only in a worker that is
building a Brevitas model, and any other model that it loads passes straight through.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, get_current_vllm_config
from vllm.model_executor.model_loader import DefaultModelLoader

from ..checkpoint.headers import CheckpointHeaders
from ..checkpoint.reader import check_finite
from ..checkpoint.schema import METHOD
from ..checkpoint.tp_sizes import check_tp
from ..errors import RefusedError
from ..utils.patching import replaced_attributes
from .coverage import (
    check_all_layers_are_served,
    check_mla,
    rebuild_bypassed_layers,
    refuse_weight_reads,
)
from .engine_features import keep_collectives_on_one_stream, refuse_deep_sleep, refuse_offloading
from .lora import wrap_lora_manager
from .method import served_layers
from .served_checkpoint import ServedCheckpoint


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


def _checked(
    tensors: Iterable[tuple[str, Tensor]], checkpoint: ServedCheckpoint
) -> Iterator[tuple[str, Tensor]]:
    # The config has checked a local folder. A hub's files are here once the first tensor is.
    unchecked = not Path(checkpoint.model).is_dir()
    for name, tensor in tensors:
        if unchecked:
            checkpoint.headers()
            unchecked = False
        yield name, check_finite(name, tensor)


def _with_aliases(names: set[str], model: nn.Module) -> set[str]:
    """A parameter can have two names, as a router's has, and a loader reports only one of them."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(parameters[name]) for name in names & parameters.keys()}
    return names | {name for name, parameter in parameters.items() if id(parameter) in loaded}


def _marked_float_experts(model: nn.Module) -> dict[str, Tensor]:
    """The first element of each float experts' weight, which is NaN until something is loaded.

    Some models load such weights without reporting them.
    """
    weights = ((name, each) for name, each in model.named_parameters() if each.numel())
    marks = {n: w.data[0, 0, 0] for n, w in weights if n.endswith(("w13_weight", "w2_weight"))}
    return {name: mark.fill_(torch.nan) for name, mark in marks.items()}


@contextmanager
def _with_weight_parameters(model: nn.Module) -> Iterator[None]:
    """Give each quantized layer a `weight` for its probe to arrive at, but only while loading.

    Afterwards it must go, because vLLM takes any `weight` that a layer has for the real one.
    """
    with ExitStack() as undo:
        for layer in served_layers(model):
            for name, parameter in layer.quant_method.make_parameters(["weight"]).items():
                if not hasattr(layer, name):
                    layer.register_parameter(name, parameter)
                    undo.callback(delattr, layer, name)
        yield


@contextmanager
def _checking(loader: Any, model: nn.Module) -> Iterator[None]:
    config: Any = get_current_vllm_config().quant_config
    checkpoint: ServedCheckpoint = config.checkpoint
    rebuild_bypassed_layers(model, config)
    check_all_layers_are_served(model, checkpoint.manifest)
    for layer in served_layers(model):
        layer.quant_method.before_loading(layer)
    check_mla(model, checkpoint.manifest)
    keep_collectives_on_one_stream(model)
    loader.on_sleep = refuse_deep_sleep
    marks = _marked_float_experts(model)
    read, track = loader.get_all_weights, loader.track_weights_loading

    def get_all_weights(*args: Any) -> Iterator[tuple[str, Tensor]]:
        return _for_the_model(_with_probes(_checked(read(*args), checkpoint), checkpoint), model)

    def track_weights_loading(model: nn.Module, loaded: set[str] | None, **kwargs: Any) -> None:
        """This check of vLLM's has one way to fail: it names the parameters that got no tensor."""
        unreported = {name for name, mark in marks.items() if not mark.isnan()}
        try:
            track(model, loaded and _with_aliases(loaded | unreported, model), **kwargs)
        except ValueError as error:
            raise RefusedError(f"{checkpoint.model} cannot be served: {error}") from error

    replacements = replaced_attributes(
        loader,
        get_all_weights=get_all_weights,
        track_weights_loading=track_weights_loading,
        enable_weights_track=True,
    )
    with _with_weight_parameters(model), replacements:
        yield


@cache
def _wrap_default_loader() -> None:
    unwrapped = DefaultModelLoader.load_weights

    @wraps(unwrapped)
    def load_weights(self: DefaultModelLoader, model: nn.Module, model_config: ModelConfig) -> None:
        with _checking(self, model) if model_config.quantization == METHOD else ExitStack():
            unwrapped(self, model, model_config)

    DefaultModelLoader.load_weights = load_weights  # type: ignore[method-assign]


def prepare_to_load(checkpoint: ServedCheckpoint) -> None:
    """Call this as vLLM begins to build the model."""
    _wrap_default_loader()
    refuse_weight_reads()
    config = get_current_vllm_config()
    refuse_offloading(config)
    if config.lora_config:
        wrap_lora_manager()
    checkpoint.download_dir = config.load_config.download_dir
    # For a TP size that does not fit, vLLM's layers would only assert on two bare numbers.
    parallel, folder = config.parallel_config, Path(checkpoint.model)
    if parallel.tensor_parallel_size > 1 and folder.is_dir():
        split_experts = not parallel.enable_expert_parallel
        check_tp(
            CheckpointHeaders(folder), parallel.tensor_parallel_size, split_experts=split_experts
        )
