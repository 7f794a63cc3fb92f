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
from torch import Tensor
from tqdm import tqdm

from ..errors import RefusedError
from ..format.reader import Checkpoint
from ..format.schema import BATCH_WARNING, DTYPES, EXTRAS, Layer, Manifest, make_manifest
from ..format.witness import witness, witnessed_layers
from ..format.writer import save_tensors, staged, write_weights
from ..lockstep.compare import lockstep, record
from ..lockstep.job import random_prompts
from ..lockstep.rebuild import rebuild
from .layers import capture_layer
from .live import LiveLayer, is_enabled, live_reference, quantized_linears, unrounded_frequencies
from .probes import probe_rows

_CPU = torch.device("cpu")
_CHANGED = (
    "The model was changed in a way that its config does not describe, so vLLM would build "
    "another one. Undo that change, or update the config."
)
_ROTARY_WARNING = (
    "Casting the model rounded its rotary frequencies to 16 bits. vLLM keeps them in float32, as "
    "the model was trained, so at long positions it differs from this model. To evaluate what is "
    "served, load the model in its dtype and cast only the quantized layers."
)


def _check_structure(model: Any, layers: dict[str, Any]) -> None:
    if model.dtype not in DTYPES.values():
        raise RefusedError(f"The model is in {model.dtype}; cast it to one of {', '.join(DTYPES)}.")
    for name, module in model.named_modules():
        owner = name.rpartition(".")[0]
        if is_enabled(module) and owner not in layers:
            raise RefusedError(
                f"{name}: only linear layers can be served quantized, and this quantizer belongs "
                f"to a {type(model.get_submodule(owner)).__name__}. Leave that module in float."
            )
        if name in layers and module is model.get_output_embeddings():
            raise RefusedError(
                f"{name}: a quantized head cannot be served. Put it in Brevitas' name_blacklist."
            )
    if not layers:
        raise RefusedError(
            "The model has no quantized linear layer. Quantize it with Brevitas first, and see "
            "that its layers are plain nn.Linear, as Brevitas passes over any other class."
        )


def _is_tied(model: Any) -> bool:
    """Quantization can untie the head and leave the config saying otherwise."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    return (
        bool(getattr(model.config, "tie_word_embeddings", False))
        and head is not None
        and torch.equal(head, model.get_input_embeddings().weight)
    )


def _float_tensors(model: Any, layers: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    tied_head = model.get_output_embeddings() if _is_tied(model) else None
    # Not `state_dict`, which Brevitas overrides and which would visit every quantizer.
    inside = tuple(f"{name}." for name in layers)
    for owner, module in model.named_modules(remove_duplicate=False):
        if not f"{owner}.".startswith(inside):
            own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
            unstored = {"weight"} if module is tied_head else module._non_persistent_buffers_set
            for name, tensor in own:
                if name not in unstored:
                    yield f"{owner}.{name}".lstrip("."), tensor.detach()


def _write_tensors(model: Any, modules: dict[str, Any], folder: Path) -> Manifest:
    layers: list[Layer] = []
    extras: dict[str, Tensor] = {}

    def weights() -> Iterator[tuple[str, Tensor]]:
        yield from _float_tensors(model, modules)
        for name, module in tqdm(modules.items(), "Exporting", unit="layer", disable=None):
            layer, stored = capture_layer(name, module, model.dtype)
            layers.append(layer)
            extras.update({f"{name}.{key}": stored.tensors[key] for key in layer.extra_shapes()})
            yield from ((f"{name}.{key}", stored.tensors[key]) for key in layer.row_shapes())

    write_weights(weights(), folder)
    manifest = make_manifest(layers, model.dtype)
    for name in witnessed_layers(manifest):
        # Weights are witnessed where they were captured, and codes where any machine can check.
        x = probe_rows(manifest.layers[name].columns, model.dtype)
        device = modules[name].weight.device
        weight = LiveLayer(modules[name], device)(x.to(device)).weight
        extras |= witness(name, x, replace(LiveLayer(modules[name], _CPU)(x), weight=weight))
    save_tensors(extras, folder / EXTRAS)
    return manifest


def _write_config(model: Any, manifest: Manifest, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = config.architectures or [type(model).__name__]
    config.dtype = model.dtype
    config.tie_word_embeddings = _is_tied(model)
    config.quantization_config = manifest.to_json()
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None):
        model.generation_config.to_json_file(folder / "generation_config.json")


def _prove_whole(model: Any, folder: Path) -> None:
    """Brevitas can change the model around its layers, so the rebuilt one runs in lockstep."""
    checkpoint = Checkpoint(folder)
    tokens = random_prompts(model.config.get_text_config().vocab_size)[1]
    recording = record(rebuild(checkpoint, _CHANGED), tokens, model.device)
    live, schemes = live_reference(model), checkpoint.schemes
    findings = lockstep(live, schemes, [recording], [tokens], model.dtype, model.device)
    if failure := next((finding for finding in findings if not finding.ok), None):
        raise RefusedError(f"The checkpoint differs from the live model at {failure}. {_CHANGED}")


def export(model: Any, path: str | os.PathLike[str], tokenizer: Any = None) -> None:
    """Write a Brevitas-quantized transformers model to the new or empty folder `path`.

    The checkpoint is proven against the live model before the folder appears. Anything that
    cannot be served exactly raises `RefusedError`. The model is left as it was.
    """
    modules = quantized_linears(model)
    _check_structure(model, modules)
    with staged(Path(path)) as folder:
        manifest = _write_tensors(model, modules, folder)
        _write_config(model, manifest, folder)
        _prove_whole(model, folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    if manifest.depends_on_batch:
        warnings.warn(BATCH_WARNING, stacklevel=2)
    if unrounded_frequencies(model):
        warnings.warn(_ROTARY_WARNING, stacklevel=2)
