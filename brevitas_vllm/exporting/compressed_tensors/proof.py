"""Reads a converted folder as the library does, and compares it with the checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import compressed_tensors
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import is_match
from torch import Tensor, nn

from ...checkpoint.files import read_headers, read_json, weight_files
from ...checkpoint.reader import Checkpoint, TensorFiles
from ...errors import RefusedError
from ...numerics.tensors import mismatches
from ...refusals import REFUSALS
from ...utils.progress import progress_bar
from .names import LayerNames


def _refuse(name: str, problem: str) -> RefusedError:
    version = compressed_tensors.__version__
    return REFUSALS["ct-decompression"].error(name, version=version, problem=problem)


def _compare(name: str, found: Tensor, expected: Tensor) -> None:
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        raise _refuse(name, f"it is {found.dtype} of shape {list(found.shape)}")
    if count := mismatches(found, expected):
        raise _refuse(name, f"{count} of its {expected.numel()} values differ")


def _schemes(folder: Path, model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The scheme that the written config gives to each module of the model."""
    config = QuantizationConfig.model_validate(
        read_json(folder / "config.json")["quantization_config"]
    )
    for path, module in model.named_modules():
        for scheme in config.config_groups.values():
            has_weight = isinstance(module, nn.Linear | nn.Embedding)
            if has_weight and is_match(path, module, scheme.targets, config.ignore):
                yield path, scheme


@torch.no_grad()
def prove(folder: Path, checkpoint: Checkpoint, names: LayerNames) -> None:
    """Refuses the folder unless it has each of the checkpoint's weights, and nothing else."""
    files = TensorFiles(read_headers(weight_files(folder)))
    schemes, unread = dict(_schemes(folder, names.model)), set(files.names())

    def read(name: str) -> Tensor:
        if (written := names.written(name)) not in unread:
            raise _refuse(written, "it is missing")
        unread.remove(written)
        return files.read(written)

    def weight_of(name: str, scheme: Any) -> Tensor:
        if scheme is None:
            return read(f"{name}.weight")
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        state = {key: read(f"{name}.{key}") for key in compressor.compression_param_names(scheme)}
        try:
            weight: Tensor = compressor.decompress(state, scheme)["weight"]
        except (RuntimeError, ValueError) as error:
            raise _refuse(name, f"it fails with {error!r}") from error
        # The library gives NVFP4 in bfloat16, whatever the model's dtype. That holds it exactly.
        return weight.to(checkpoint.dtype) if "weight_global_scale" in state else weight

    for name in progress_bar(checkpoint.layers, "Proving", "layer"):
        weight = weight_of(name, schemes.pop(names.path(name), None))
        _compare(f"{name}.weight", weight, checkpoint.load(name).weight)
    biases = [f"{name}.bias" for name, layer in checkpoint.layers.items() if layer.bias]
    for name in (*biases, *checkpoint.float_names()):
        _compare(name, read(name), checkpoint.weights.read(name))
    if schemes:
        raise _refuse(min(schemes), "the config quantizes this float layer")
    if unread:
        raise _refuse(min(unread), "it belongs to no layer")
