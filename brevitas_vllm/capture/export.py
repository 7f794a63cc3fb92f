"""`brevitas_vllm.export`: a whole model to a checkpoint, proven against the live one."""

import copy
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from brevitas.nn.mixin.parameter import QuantWeightMixin
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from ..errors import RefusedError
from ..format.reader import Checkpoint
from ..format.schema import BATCH_WARNING, DTYPES, EXTRAS, Layer, Manifest, make_manifest
from ..format.witness import witness, witnessed_layers
from ..format.writer import save_tensors, staged, write_weights
from ..lockstep.compare import lockstep, record
from ..lockstep.job import random_prompts
from ..lockstep.rebuild import rebuild
from ..lockstep.stretches import first_float_difference
from .layers import capture_layer
from .live import LiveLayer
from .probes import probe
from .reference import live_reference, unrounded_frequencies
from .structure import Found, configured_tensors, find_layers

_CPU = torch.device("cpu")
_REORDERED = {"bloom", "falcon"}
_CHANGED = (
    "The model was changed in a way that its config does not describe, so vLLM would build "
    "another one. Undo that change, or update the config."
)
_ROTARY_WARNING = (
    "Casting the model rounded its rotary frequencies to 16 bits. vLLM keeps them in float32, as "
    "the model was trained, so at long positions it differs from this model. To evaluate what is "
    "served, load the model in its dtype and cast only the quantized layers."
)


def _is_tied(model: Any, layers: dict[str, Found]) -> bool:
    """Quantization can untie the head and leave the config saying otherwise."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    return (
        bool(getattr(model.config, "tie_word_embeddings", False))
        and head is not None
        and not any(found.module in (head, embedding) for found in layers.values())
        and torch.equal(head.weight, embedding.weight)
    )


def _float_tensors(model: Any, layers: dict[str, Found]) -> Iterator[tuple[str, Tensor]]:
    tied_head = model.get_output_embeddings() if _is_tied(model, layers) else None
    configured = configured_tensors(model)
    # Not `state_dict`, which Brevitas overrides and which would visit every quantizer.
    inside = tuple(f"{name}." for name in layers)
    for owner, module in model.named_modules(remove_duplicate=False):
        if f"{owner}.".startswith(inside):
            continue
        unstored = set(module._non_persistent_buffers_set)
        if module is tied_head:
            unstored.add("weight")
        if isinstance(module, nn.Linear) and f"{owner}.bias" not in configured:
            unstored.add("bias")  # all zero, or this would be one of the `layers`
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        for name, tensor in own:
            if name not in unstored:
                yield f"{owner}.{name}".lstrip("."), tensor.detach()
        if isinstance(module, QuantWeightMixin):
            inside += (f"{owner}.",)  # its quantizers are off, and their state is no weight


def _witness(layer: Layer, found: Found, dtype: torch.dtype) -> dict[str, Tensor]:
    """Weights are witnessed where they were captured, and codes where any machine can check."""
    x, device = probe(layer.kind, layer.rows, layer.columns, dtype), found.core.weight.device
    call = LiveLayer(found, _CPU)(x)
    if device != _CPU:
        call = replace(call, weight=LiveLayer(found, device)(x.to(device)).weight)
    return {f"{layer.name}.witness.{key}": tensor for key, tensor in witness(x, call).items()}


def _write_tensors(model: Any, modules: dict[str, Found], folder: Path) -> Manifest:
    layers: list[Layer] = []
    extras: dict[str, Tensor] = {}

    def weights() -> Iterator[tuple[str, Tensor]]:
        yield from _float_tensors(model, modules)
        for name, found in tqdm(modules.items(), "Exporting", unit="layer", disable=None):
            layer, stored = capture_layer(name, found, model.dtype)
            layers.append(layer)
            extras.update({f"{name}.{key}": stored.tensors[key] for key in layer.extra_shapes()})
            yield from ((f"{name}.{key}", stored.tensors[key]) for key in layer.row_shapes())

    write_weights(weights(), folder)
    manifest = make_manifest(layers, model.dtype)
    for name in witnessed_layers(manifest):
        extras |= _witness(manifest.layer(name), modules[name], model.dtype)
    save_tensors(extras, folder / EXTRAS)
    return manifest


def _write_config(model: Any, manifest: Manifest, tied: bool, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = config.architectures or [type(model).__name__]
    config.dtype = model.dtype
    config.tie_word_embeddings = tied
    config.quantization_config = manifest.to_json()
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None):
        model.generation_config.to_json_file(folder / "generation_config.json")


def _prove_whole(model: Any, folder: Path) -> None:
    """Brevitas can change the model around its layers, so the rebuilt one runs in lockstep."""
    checkpoint = Checkpoint(folder)
    tokens = random_prompts(model.config.get_text_config().vocab_size)[1]
    rebuilt, live = rebuild(checkpoint, _CHANGED), live_reference(model, checkpoint)
    rebuilt_model: Any = rebuilt.model
    rebuilt_model.config._attn_implementation = model.config._attn_implementation
    recording = record(rebuilt, tokens, model.device)
    findings = lockstep(live, [recording], [tokens], model.dtype, model.device)
    failure = next((str(finding) for finding in findings if not finding.ok), None)
    if place := failure or first_float_difference(rebuilt, live, recording.steps[0]):
        raise RefusedError(f"The checkpoint differs from the live model at {place}. {_CHANGED}")


def _check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise RefusedError(
            f"A {type(model).__name__} cannot be exported. Pass a transformers model with its "
            "language head, quantized without tracing it."
        )
    if model.dtype not in DTYPES.values():
        raise RefusedError(f"The model is in {model.dtype}; cast it to one of {', '.join(DTYPES)}.")
    if model.config.model_type in _REORDERED:
        raise RefusedError(
            f"vLLM reorders the rows of query_key_value in {model.config.model_type} models, and "
            "lockstep cannot follow that, so nothing can be proven. This type is not supported."
        )


def export(model: Any, path: str | os.PathLike[str], tokenizer: Any = None) -> None:
    """Write a Brevitas-quantized transformers model to the new or empty folder `path`.

    The checkpoint is proven against the live model before the folder appears. Anything that
    cannot be served exactly raises `RefusedError`. The model is left as it was.
    """
    _check_model(model)
    modules = find_layers(model)
    if not modules:
        raise RefusedError(
            "The model has no quantized linear layer. Either Brevitas has not quantized it, or its "
            "layers are not plain nn.Linear, the only class that Brevitas replaces."
        )
    with staged(Path(path)) as folder:
        manifest = _write_tensors(model, modules, folder)
        _write_config(model, manifest, _is_tied(model, modules), folder)
        _prove_whole(model, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    if manifest.depends_on_batch:
        warnings.warn(BATCH_WARNING, stacklevel=2)
    if unrounded_frequencies(model):
        warnings.warn(_ROTARY_WARNING, stacklevel=2)
