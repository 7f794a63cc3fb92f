"""Reads a converted folder as the library does, and compares it with the checkpoint."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import compressed_tensors
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import is_match
from torch import Tensor, nn
from tqdm import tqdm

from ...checkpoint.files import read_headers, read_json, weight_files
from ...checkpoint.reader import Checkpoint, TensorFiles
from ...numerics.tensors import mismatches
from ...refusals import REFUSALS


def _refuse(name: str, problem: str) -> Exception:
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
            if is_match(path, module, scheme.targets, config.ignore):
                yield path, scheme


@torch.no_grad()
def prove(folder: Path, checkpoint: Checkpoint, model: nn.Module, paths: Mapping[str, str]) -> None:
    """`paths` has the module in `model` of each layer whose weight is quantized."""
    files, schemes = TensorFiles(read_headers(weight_files(folder))), dict(_schemes(folder, model))
    for path in sorted(schemes.keys() ^ set(paths.values())):
        raise _refuse(path, "it is quantized in only one of them")
    unread = set(files.names())

    def read(name: str) -> Tensor:
        if name not in unread:
            raise _refuse(name, "it is missing")
        unread.remove(name)
        return files.read(name)

    for name, path in tqdm(paths.items(), "Proving", unit="layer", disable=None):
        compressor = BaseCompressor.get_value_from_registry(schemes[path].format)
        suffixes = compressor.compression_param_names(schemes[path])
        state = {suffix: read(f"{name}.{suffix}") for suffix in suffixes}
        weight = compressor.decompress(state, schemes[path])["weight"]
        _compare(f"{name}.weight", weight, checkpoint.load(name).weight)
    for name in checkpoint.headers:
        owner, _, suffix = name.rpartition(".")
        if owner not in paths or suffix == "bias":
            _compare(name, read(name), checkpoint.weights.read(name))
    for name in sorted(unread):
        raise _refuse(name, "it belongs to no layer")
