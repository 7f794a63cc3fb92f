"""A whole checkpoint to compressed-tensors, a layer at a time."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ...checkpoint.companions import companions, copy_companions
from ...checkpoint.files import QUANTIZERS
from ...checkpoint.model_card import note_conversion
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
from ...utils.progress import progress_bar
from ..convert.convert import convert as convert_export
from ..convert.options import ConvertOptions, flag
from .config import quantization_config
from .global_scales import choose_global_scales
from .model_types import check_model_type
from .names import LayerNames
from .notes import caveats, summary
from .proof import prove
from .schemes import WeightArgs, check_fused_layers, choose_args
from .tensors import compress, compress_nvfp4


def _tensors(
    checkpoint: Checkpoint, chosen: Mapping[str, WeightArgs], global_scales: Mapping[str, float]
) -> Iterator[tuple[str, Tensor]]:
    for name, layer in progress_bar(checkpoint.layers.items(), "Converting", "layer"):
        stored = checkpoint.load(name)
        if name in chosen and layer.scheme.weight:
            weight = packed_weight(layer.scheme.weight, stored.tensors, Shard(layer.in_features))
            if name in global_scales:
                tensors = compress_nvfp4(weight, chosen[name], global_scales[name])
            else:
                tensors = compress(name, weight, chosen[name])
        else:
            tensors = {"weight": stored.weight}
        tensors |= {"bias": stored.tensors["bias"]} if layer.bias else {}
        yield from ((f"{name}.{suffix}", tensor) for suffix, tensor in tensors.items())
    yield from ((name, checkpoint.read_float(name)) for name in checkpoint.float_names())


@torch.no_grad()
def _convert_checkpoint(checkpoint: Checkpoint, target: Path) -> list[str]:
    for name, attention in checkpoint.attention.items():
        raise REFUSALS["ct-attention"].error(name, attention=attention)
    if not (chosen := choose_args(checkpoint.layers.values())):
        raise RefusedError(f"{checkpoint.folder} has no quantized weight. Serve the float model.")
    check_model_type(checkpoint)
    check_fit(checkpoint)
    architecture = architecture_of(checkpoint.manifest.model_type)
    model = empty_model(checkpoint.folder, architecture, checkpoint.dtype, checkpoint.headers)
    names = LayerNames(checkpoint, model)
    for name in checkpoint.layers:
        if isinstance(model.get_submodule(names.path(name)), Conv1D):
            raise REFUSALS["ct-conv1d"].error(name)
    floats = names.float_layers(chosen)
    check_fused_layers(chosen, floats)
    checkpoint.check_digests()
    check_witnesses(checkpoint)
    tensors = _tensors(checkpoint, chosen, choose_global_scales(checkpoint, chosen))

    copy_companions(companions(checkpoint.folder), target)
    note_conversion(target)
    write_weights(((names.written(name), each) for name, each in tensors), target)
    targets = {each: args for name, args in chosen.items() for each in names.targets(name)}
    ignore = (each for name in floats for each in names.targets(name))
    quantization = {"quantization_config": quantization_config(targets, ignore)}
    write_config(checkpoint.config | quantization | CONVERTED_BY, target)
    prove(target, checkpoint, names)
    return [*summary(checkpoint, chosen), *checkpoint.notes(), *caveats(checkpoint, chosen)]


def convert(
    source: Path, target: Path, options: ConvertOptions, *, accept_edits: bool = False
) -> list[str]:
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
    # The result has no record of what was evaluated, so nothing could find the edits later.
    if not accept_edits and (edits := checkpoint.edits()):
        raise RefusedError(
            f"{source} was evaluated without these edits: {', '.join(edits)}. Undo them, or pass "
            "--accept config to convert the edited model."
        )
    return _convert_checkpoint(checkpoint, target)
