"""Opens a checkpoint folder, and checks that its files hold what its config.json says."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import RefusedError
from ..numerics.linear import StoredLayer
from .schema import DAMAGED, DTYPES, EXTRAS, METHOD, Layer, Manifest, parse_manifest

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RefusedError(f"Cannot read {path}: {error}. Is this a checkpoint folder?") from None
    if not isinstance(content, dict):
        raise RefusedError(f"{path} holds no JSON object. {DAMAGED}")
    return content


@dataclass(frozen=True)
class _Entry:
    file: Path
    shape: tuple[int, ...]


class TensorFiles:
    """The tensors of some safetensors files, read one at a time."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._entries: dict[str, _Entry] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    for name in opened.keys():  # noqa: SIM118 - not a dict
                        shape = tuple(opened.get_slice(name).get_shape())
                        self._entries[name] = _Entry(file, shape)
            except (OSError, SafetensorError) as error:
                raise RefusedError(f"Cannot read {file}: {error}. {DAMAGED}") from None

    def names(self) -> list[str]:
        return list(self._entries)

    def read(self, name: str) -> Tensor:
        if name not in self._entries:
            raise RefusedError(f"{name} is missing. {DAMAGED}")
        with safe_open(self._entries[name].file, "pt") as opened:
            tensor: Tensor = opened.get_tensor(name)
        return tensor

    def check_shapes(self, layer: Layer, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for suffix, shape in shapes.items():
            entry = self._entries.get(f"{layer.name}.{suffix}")
            if entry is None:
                raise layer.missing(suffix)
            if entry.shape != shape:
                raise layer.misshapen(suffix, entry.shape)

    def read_layer(
        self, layer: Layer, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype
    ) -> dict[str, Tensor]:
        self.check_shapes(layer, shapes)
        tensors = {suffix: self.read(f"{layer.name}.{suffix}") for suffix in shapes}
        for suffix, tensor in tensors.items():
            check_values(layer, suffix, tensor, dtype)
        return tensors


def check_values(layer: Layer, suffix: str, tensor: Tensor, model_dtype: torch.dtype) -> None:
    needed = layer.dtype_of(suffix, model_dtype)
    if tensor.dtype != needed:
        raise RefusedError(f"{layer.name}: {suffix} is {tensor.dtype}, not {needed}. {DAMAGED}")
    if tensor.is_floating_point() and not tensor.isfinite().all():
        raise RefusedError(f"{layer.name}: {suffix} has values that are not finite. {DAMAGED}")
    if suffix == "weight_group":
        groups = layer.extra_shapes()["weight_scale"][0]
        if ((tensor < 0) | (tensor >= groups)).any():
            raise RefusedError(f"{layer.name}: {suffix} names groups that do not exist. {DAMAGED}")


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / SINGLE_FILE]
    names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    if outside := [name for name in names if Path(name).name != name]:
        raise RefusedError(f"{folder / INDEX} names {outside[0]}, outside its folder. {DAMAGED}")
    return [folder / name for name in names]


def read_manifest(folder: Path) -> Manifest:
    config = read_json(folder / "config.json").get("quantization_config")
    if not isinstance(config, dict) or config.get("quant_method") != METHOD:
        raise RefusedError(
            f"{folder} is not a brevitas-vllm checkpoint: config.json has no quant_method "
            f"'{METHOD}'. Write one with `brevitas-vllm quantize` or `brevitas_vllm.export`."
        )
    return parse_manifest(config)


class Checkpoint:
    """A folder whose quantized layers all have their tensors, in the right shapes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.dtype = DTYPES[self.manifest.dtype]
        self.layers = {name: self.manifest.layer(name) for name in self.manifest.layers}
        self.weights = TensorFiles(_weight_files(folder))
        self.extras = TensorFiles([folder / EXTRAS])
        for layer in self.layers.values():
            self.weights.check_shapes(layer, layer.row_shapes())
            self.extras.check_shapes(layer, layer.extra_shapes())
        for name in self.float_names():
            owner, _, suffix = name.rpartition(".")
            if owner in self.layers:
                raise RefusedError(f"{owner}: {suffix} is no part of its scheme. {DAMAGED}")

    def load(self, name: str) -> StoredLayer:
        layer = self.layers[name]
        tensors = self.weights.read_layer(layer, layer.row_shapes(), self.dtype)
        tensors |= self.extras.read_layer(layer, layer.extra_shapes(), self.dtype)
        return StoredLayer(layer.scheme, layer.columns, tensors)

    def float_names(self) -> list[str]:
        """The tensors that belong to no quantized layer."""
        ours = {
            f"{name}.{suffix}"
            for name, layer in self.layers.items()
            for suffix in layer.row_shapes()
        }
        return [name for name in self.weights.names() if name not in ours]
