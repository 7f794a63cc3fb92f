"""`brevitas_vllm.export`: a whole model to a checkpoint, proven against the live one."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ...checkpoint.dtypes import dtype_name
from ...checkpoint.limits import check_limits
from ...checkpoint.reader import Checkpoint, check_finite
from ...checkpoint.schema import EXTRAS, Layer, Manifest, make_manifest
from ...checkpoint.staging import staged
from ...checkpoint.witness import witness, witnessed_layers
from ...checkpoint.writer import save_tensors, write_config, write_weights
from ...errors import RefusedError
from ...lockstep.compare import lockstep, record
from ...lockstep.images import with_image
from ...lockstep.rebuild import rebuild
from ...lockstep.replay import Replay
from ...lockstep.requests import random_requests
from ...lockstep.stretches import first_float_difference
from ...lockstep.timeline import trace
from ...models.names import in_tower
from ...numerics.probes import probe
from .checks import caveats, check_layers, check_model
from .float_tensors import float_tensors, stored_config
from .layers import export_layer
from .live_layer import LiveLayer
from .quant_model import QuantModel, QuantModule
from .reference import live_reference

_CPU = torch.device("cpu")
_CHANGED = (
    "The model was changed in a way that its config does not describe, so vLLM would build "
    "another one. Undo that change, or update the config."
)


def _witness(layer: Layer, quant_module: QuantModule, dtype: torch.dtype) -> dict[str, Tensor]:
    """Weights are witnessed where they were captured, and codes where any machine can check."""
    x, device = (
        probe(layer.kind, layer.out_features, layer.in_features, dtype),
        quant_module.core.weight.device,
    )
    call = LiveLayer(quant_module, _CPU)(x)
    if device != _CPU:
        call = replace(call, weight=LiveLayer(quant_module, device)(x.to(device)).weight)
    return {f"{layer.name}.witness.{key}": tensor for key, tensor in witness(x, call).items()}


def _write_tensors(quant_model: QuantModel, folder: Path) -> Manifest:
    model, modules = quant_model.model, quant_model.layers
    layers: list[Layer] = []
    extras: dict[str, Tensor] = {}

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in float_tensors(quant_model):
            yield name, check_finite(name, tensor, "Start from a model whose values all are.")
        for name, quant_module in tqdm(modules.items(), "Exporting", unit="layer", disable=None):
            layer, stored = export_layer(name, quant_module, model.dtype)
            layers.append(layer)
            extras.update({f"{name}.{key}": stored.tensors[key] for key in layer.extra_shapes()})
            yield from ((f"{name}.{key}", stored.tensors[key]) for key in layer.row_shapes())

    write_weights(weights(), folder)
    manifest = make_manifest(layers, dtype_name(model.dtype), model.config.model_type)
    for name in witnessed_layers(manifest):
        extras |= _witness(manifest.layer(name), modules[name], model.dtype)
    save_tensors(extras, folder / EXTRAS)
    return manifest


def _prove_whole(quant_model: QuantModel, checkpoint: Checkpoint) -> None:
    """Brevitas can change the model around its layers, so the rebuilt one runs in lockstep."""
    model, folder = quant_model.model, checkpoint.folder
    request = with_image(random_requests(model.config)[1], folder, quant_model.architecture)
    if not request.image and (tower := next(filter(in_tower, checkpoint.layers), None)):
        can = quant_model.architecture.image_prompt
        raise RefusedError(
            f"{tower}: only an image can prove a quantized vision tower. Leave it in float"
            + (", or pass the model's processor as `tokenizer`." if can else " in this type.")
        )
    rebuilt, live = rebuild(checkpoint, _CHANGED), live_reference(quant_model, checkpoint)
    twin: Any = rebuilt.model
    twin.config._attn_implementation = model.config._attn_implementation
    recording = record(rebuilt, request, model.device)
    findings = lockstep(live, [recording], [request], model.dtype, model.device)
    place = next((str(finding) for finding in findings if not finding.ok), None)
    # Another class may round its constants elsewhere, such as in a table of rotary angles.
    if not place and type(twin) is type(model):
        replay = Replay(checkpoint.layers, [recording], trace(recording.steps, [request]), {})
        place = first_float_difference(rebuilt, live, replay)
    if place:
        raise RefusedError(f"The checkpoint differs from the live model at {place}. {_CHANGED}")


def export(
    model: Any, path: str | os.PathLike[str], tokenizer: Any = None, *, overwrite: bool = False
) -> None:
    """Write a Brevitas-quantized transformers model to the new or empty folder `path`.

    For a model that takes images, pass its processor as `tokenizer`. The checkpoint is proven
    against the live model before the folder appears, or with `overwrite` replaces an earlier one.
    Anything that cannot be served exactly raises `RefusedError`. The model is left as it was.
    """
    check_model(model)
    quant_model = QuantModel(model)
    config = stored_config(quant_model)
    check_limits(config)
    check_layers(quant_model)
    with staged(Path(path), overwrite) as folder:
        manifest = _write_tensors(quant_model, folder)
        write_config(config | {"quantization_config": manifest.to_json()}, folder)
        if getattr(model, "generation_config", None):
            model.generation_config.to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        checkpoint = Checkpoint(folder, being_written=True)
        _prove_whole(quant_model, checkpoint)
        checkpoint.write_inventory()
    for caveat in caveats(quant_model, manifest):
        warnings.warn(caveat, stacklevel=2)
