"""A whole checkpoint to compressed-tensors, a layer at a time."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers.pytorch_utils import Conv1D

from ...checkpoint.files import INDEX, QUANTIZERS, inside
from ...checkpoint.reader import Checkpoint
from ...checkpoint.rebuild import check_fit, empty_model
from ...checkpoint.staging import CONVERTED_BY
from ...checkpoint.witness import check_witnesses
from ...checkpoint.writer import write_config, write_weights
from ...errors import RefusedError
from ...models.architectures import architecture_of
from ...numerics.linear import packed_weight
from ...numerics.sharding import Shard
from ...refusals import REFUSALS
from ..convert.convert import convert as convert_export
from ..convert.options import ConvertOptions, flag
from .config import quantization_config
from .names import aliases, float_layers, module_paths
from .notes import caveats, summary
from .proof import prove
from .schemes import WeightArgs, check_fused_layers, choose_args
from .tensors import compress

# These types are stored in layouts that only vLLM reads.
_NOT_IN_TRANSFORMERS = "qwen", "baichuan", "chatglm", "internlm2"


def _empty_model(checkpoint: Checkpoint) -> Any:
    if (model_type := checkpoint.manifest.model_type) in _NOT_IN_TRANSFORMERS:
        raise REFUSALS["ct-layout"].error("config.json", model_type=model_type)
    check_fit(checkpoint)
    architecture = architecture_of(model_type)
    return empty_model(checkpoint.folder, architecture, checkpoint.dtype, checkpoint.headers)


def _tensors(
    checkpoint: Checkpoint, chosen: Mapping[str, WeightArgs]
) -> Iterator[tuple[str, Tensor]]:
    for name, layer in tqdm(checkpoint.layers.items(), "Converting", unit="layer", disable=None):
        tensors = dict(checkpoint.load(name).tensors)
        if spec := layer.scheme.weight:
            bias = {"bias": tensors["bias"]} if layer.bias else {}
            weight = packed_weight(spec, tensors, Shard(layer.in_features))
            tensors = compress(name, weight, chosen[name]) | bias
        yield from ((f"{name}.{suffix}", tensor) for suffix, tensor in tensors.items())
    yield from ((name, checkpoint.read_float(name)) for name in checkpoint.float_names())


def _copy_other_files(source: Path, target: Path) -> None:
    """Copies the tokenizer, a licence and the like. Our own files are in a subfolder."""
    for file in (*source.glob("[!.]*"), *source.glob("additional_chat_templates/[!.]*")):
        name = file.relative_to(source)
        if file.is_file() and file.suffix != ".safetensors" and name.name != INDEX:
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(inside(source, name), target / name)


@torch.no_grad()
def _convert_checkpoint(checkpoint: Checkpoint, target: Path) -> list[str]:
    for name, attention in checkpoint.attention.items():
        raise REFUSALS["ct-attention"].error(name, attention=attention)
    if not (chosen := choose_args(checkpoint.layers.values())):
        raise RefusedError(f"{checkpoint.folder} has no quantized weight. Serve the float model.")
    model = _empty_model(checkpoint)
    for name in checkpoint.layers:
        if isinstance(model.get_submodule(module_paths(checkpoint, model, name)[0]), Conv1D):
            raise REFUSALS["ct-conv1d"].error(name)
    floats = float_layers(checkpoint, model, chosen)
    check_fused_layers(chosen, floats)
    check_witnesses(checkpoint)

    _copy_other_files(checkpoint.folder, target)
    write_weights(_tensors(checkpoint, chosen), target)
    targets = {alias: args for n, args in chosen.items() for alias in aliases(checkpoint, model, n)}
    ignore = (alias for name in floats for alias in aliases(checkpoint, model, name))
    quantization = {"quantization_config": quantization_config(targets, ignore)}
    write_config(checkpoint.config | quantization | CONVERTED_BY, target)
    paths = {name: module_paths(checkpoint, model, name)[0] for name in chosen}
    prove(target, checkpoint, model, paths)
    return [*summary(checkpoint, chosen), *caveats(checkpoint, chosen)]


def convert(source: Path, target: Path, options: ConvertOptions) -> list[str]:
    """Writes a checkpoint, or Brevitas' own export, to the empty folder `target`.

    Returns the lines that say what was written, and what to know before serving it.
    """
    if (source / QUANTIZERS).exists():
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            assumptions = convert_export(source, Path(scratch), options)
            lines = _convert_checkpoint(Checkpoint(Path(scratch)), target)
        return list(dict.fromkeys([*assumptions, *lines]))
    checkpoint = Checkpoint(source)
    for field in fields(options):
        if getattr(options, field.name) is not field.default:
            raise RefusedError(
                f"{flag(field.name)} is only for Brevitas' own export. The checkpoint {source} "
                "records all that is needed, so leave the option out."
            )
    return _convert_checkpoint(checkpoint, target)
