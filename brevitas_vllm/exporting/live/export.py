"""`brevitas_vllm.export`: a whole model to a checkpoint, proven against the live one."""

import gc
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from torch import Tensor

from ...checkpoint.companions import MODULES, companions, copy_companions
from ...checkpoint.dtypes import dtype_name
from ...checkpoint.float_share import FloatShare, float_share
from ...checkpoint.hub import model_file
from ...checkpoint.limits import check_limits
from ...checkpoint.model_card import write_card
from ...checkpoint.provenance import Provenance
from ...checkpoint.reader import Checkpoint, check_finite
from ...checkpoint.schema import Layer, Manifest, make_manifest
from ...checkpoint.staging import staged
from ...checkpoint.witness import witness, witnessed_layers
from ...checkpoint.writer import add_generation_keys, write_config, write_extras, write_weights
from ...lockstep.compare import float_parts, lockstep
from ...lockstep.recordings.images import with_image
from ...lockstep.recordings.requests import random_requests
from ...lockstep.reference_run import run_reference
from ...lockstep.references.reference import rebuilt_reference
from ...models.names import in_tower
from ...numerics.cublas import summing_in_float32
from ...numerics.samples import sample_input
from ...refusals import REFUSALS
from ...utils.memory import release_freed_memory, releasing_memory
from ...utils.progress import progress_bar
from ..checks import LayerChecker, check_prepared
from ..tokenization import check_processor, ensure_same_tokens
from .attention import attention_witnesses, export_attention
from .checks import caveats, check_layers, check_model
from .float_tensors import float_tensors, stored_config
from .layers import export_layer
from .live_layer import LiveLayer
from .quant_model import QuantModel, QuantModule
from .reference import live_reference

_CPU = torch.device("cpu")
_CHANGED = REFUSALS["changed-model"]


def _witness(layer: Layer, quant_module: QuantModule, dtype: torch.dtype) -> dict[str, Tensor]:
    """Codes come from the CPU, so that any machine can check them.

    The weight comes from the layer's own device, as the checkpoint's tensors did.
    """
    x = sample_input(layer.kind, layer.out_features, layer.in_features, dtype)
    device = quant_module.device
    call = LiveLayer(quant_module, _CPU)(x)
    if device != _CPU:
        call = replace(call, weight=LiveLayer(quant_module, device)(x.to(device)).weight)
    return {f"{layer.name}.witness.{key}": tensor for key, tensor in witness(x, call).items()}


def _write_tensors(quant_model: QuantModel, folder: Path) -> Manifest:
    model, modules = quant_model.model, quant_model.layers
    check_prepared(model)
    checker = LayerChecker(model)
    layers: list[Layer] = []
    extras: dict[str, Tensor] = {}
    attention = []
    for name, each in quant_model.attention.items():
        attention_layer, tensors = export_attention(name, each, model.dtype)
        attention.append(attention_layer)
        extras |= tensors

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in float_tensors(quant_model):
            yield name, check_finite(name, tensor, "Start from a model whose values all are.")
        for name, quant_module in progress_bar(modules.items(), "Exporting", "layer"):
            layer, stored = export_layer(name, quant_module, model.dtype)
            checker.check(layer, quant_module.path)
            layers.append(layer)
            release_freed_memory()
            extras.update({f"{name}.{key}": stored.tensors[key] for key in layer.extra_shapes()})
            yield from ((f"{name}.{key}", stored.tensors[key]) for key in layer.row_shapes())

    digests = write_weights(weights(), folder)
    manifest = make_manifest(layers, dtype_name(model.dtype), model.config.model_type, attention)
    extras |= attention_witnesses(manifest, quant_model.attention, model.dtype)
    for name in witnessed_layers(manifest):
        extras |= _witness(manifest.layer(name), modules[name], model.dtype)
    write_extras(extras, folder, digests)
    return manifest


def _prove_whole(quant_model: QuantModel, checkpoint: Checkpoint) -> None:
    """Rebuild the model from the checkpoint, and compare it with the live one in lockstep.

    Each layer has been proven already, but Brevitas can also change the model around its layers.
    """
    model, folder = quant_model.model, checkpoint.folder
    text, architecture = random_requests(model.config)[1], quant_model.architecture
    request = with_image(text, folder, architecture, **architecture.single_tile)
    if not request.image and (tower := next(filter(in_tower, checkpoint.layers), None)):
        raise REFUSALS["tower-without-image"].error(tower)
    way_out = f"The config does not describe a change to the model. {_CHANGED.way_out}."
    device = next((each.device for each in quant_model.layers.values()), _CPU)
    rebuilt = rebuilt_reference(checkpoint, way_out)
    rebuilt.model.config._attn_implementation = model.config._attn_implementation
    run = run_reference(rebuilt, request, device)
    # Only the same class is sure to round its constants, such as rotary angles, at the same points.
    expected = float_parts(rebuilt, run) if type(rebuilt.model) is type(model) else None
    # Each model has an embedding and a head, and only one model's need be in memory at a time.
    del rebuilt
    gc.collect()
    live = live_reference(quant_model, checkpoint)
    findings = lockstep(live, run, device, track=lambda work, _: releasing_memory(work))
    site = next((str(finding) for finding in findings if not finding.ok), None)
    if expected and not site:
        site = expected.first_difference(float_parts(live, run))
    if site:
        raise _CHANGED.error(type(model).__name__, site=site)


def _pooling_files(name: str) -> dict[str, Path]:
    """Those of the model that this one was loaded from. transformers keeps only its name."""
    try:
        if name and model_file(name, MODULES):
            return companions(name, only_pooling=True)
    except (OSError, HFValidationError):
        warnings.warn(
            f"The model was loaded from {name}, which cannot be read now. If that has a {MODULES}, "
            "copy it to the checkpoint with the folders that it names, or vLLM will not pool as "
            "it says.",
            stacklevel=3,
        )
    return {}


def export_quietly(
    model: Any,
    path: Path,
    tokenizer: Any,
    files: Mapping[str, Path],
    *,
    overwrite: bool,
    provenance: Provenance | None = None,
) -> FloatShare:
    """`export` for a caller that says by itself what stayed in float. It still warns.

    `files` are copied into the checkpoint, and `tokenizer` is saved only if they lack its like.
    With a `provenance`, the checkpoint gets a model card.
    """
    check_model(model)
    quant_model = QuantModel(model)
    config = stored_config(quant_model)
    check_limits(config)
    check_layers(quant_model)
    if tokenizer is not None:
        has_processor = hasattr(tokenizer, "image_processor")
        check_processor(type(model).__name__, config, has_processor=has_processor)
    with staged(path, overwrite) as folder, summing_in_float32():
        manifest = _write_tensors(quant_model, folder)
        write_config(config | {"quantization_config": manifest.to_json()}, folder)
        if getattr(model, "generation_config", None):
            model.generation_config.to_json_file(folder / "generation_config.json")
        copy_companions(files, folder)
        add_generation_keys(model.config, quant_model.architecture.generation_keys, folder)
        if tokenizer is not None:
            ensure_same_tokens(folder, tokenizer)
        if provenance:
            provenance.write(folder)
            write_card(folder, provenance)
        checkpoint = Checkpoint(folder, being_written=True)
        _prove_whole(quant_model, checkpoint)
        checkpoint.write_records()
    floats = float_share(checkpoint)
    for caveat in caveats(quant_model, manifest, floats):
        # The warning points at the line that called `export`.
        warnings.warn(caveat, stacklevel=3)
    return floats


def export(
    model: Any, path: str | os.PathLike[str], tokenizer: Any = None, *, overwrite: bool = False
) -> None:
    """Write a Brevitas-quantized transformers model to the new or empty folder `path`.

    For a model that takes images, pass its processor as `tokenizer`. The checkpoint is proven
    against the live model before the folder appears, or with `overwrite` replaces an earlier one.
    accelerate may have spread or offloaded the model; it is then read a layer at a time.
    If the model was loaded from one of sentence-transformers', its pooling files are copied.
    Anything that cannot be served exactly raises `RefusedError`. The model is left as it was.
    The share of the parameters that is quantized, and why the rest is not, goes to stderr.
    """
    files = _pooling_files(getattr(model, "name_or_path", ""))
    floats = export_quietly(model, Path(path), tokenizer, files, overwrite=overwrite)
    print(*floats.lines(), sep="\n", file=sys.stderr, flush=True)
