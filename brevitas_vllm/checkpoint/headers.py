"""Checks that a checkpoint's files hold the tensors that it calls for, without reading any."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from .files import (
    TensorHeader,
    inside,
    read_headers,
    read_json,
    refuse_brevitas_export,
    weight_files,
)
from .limits import check_limits, fixed_values
from .schema import DAMAGED, EXTRAS, METHOD, Layer, Manifest, parse_manifest

INVENTORY = "brevitas/inventory.json"
# Marks a folder that is still being written, or whose writer was killed.
INCOMPLETE = "INCOMPLETE"


def check_headers(
    headers: Mapping[str, TensorHeader],
    layer: Layer,
    shapes: Mapping[str, tuple[int, ...]],
    dtype: str,
) -> None:
    for suffix, shape in shapes.items():
        if (header := headers.get(f"{layer.name}.{suffix}")) is None:
            raise layer.missing(suffix)
        if header.shape != shape:
            raise layer.misshapen(suffix, header.shape)
        if header.dtype != layer.dtype_of(suffix, dtype):
            raise layer.mistyped(suffix, header.dtype, dtype)


def _read_manifest(folder: Path, config: Mapping[str, Any]) -> Manifest:
    quantization = config.get("quantization_config")
    if not isinstance(quantization, dict) or quantization.get("quant_method") != METHOD:
        refuse_brevitas_export(folder)
        raise RefusedError(
            f"{folder} is not a brevitas-vllm checkpoint: config.json has no quant_method "
            f"'{METHOD}'. Write one with `brevitas-vllm quantize` or `brevitas_vllm.export`."
        )
    return parse_manifest(quantization)


def _changes(written: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[str]:
    """Between two inventories."""
    for key, was in written["config"].items():
        if (now := found["config"].get(key)) != was:
            yield f"config.json has {key} = {now!r}, but the weights were written with {was!r}"
    before, after = written["tensors"], found["tensors"]
    for name in sorted(before.keys() | after.keys()):
        if name not in after:
            yield f"{name} is missing"
        elif name not in before:
            yield f"{name} is no tensor of this model"
        elif after[name] != before[name]:
            yield f"{name} is {after[name]}, but it was written as {before[name]}"


class CheckpointHeaders:
    """A folder whose tensors are all there, in the right shapes and dtypes."""

    def __init__(self, folder: Path, *, being_written: bool = False) -> None:
        if not being_written and (folder / INCOMPLETE).exists():
            raise RefusedError(f"{folder} was never finished. Remove it, and export again.")
        self.folder = folder
        self.config = read_json(inside(folder, "config.json"))
        self.manifest = _read_manifest(folder, self.config)
        check_limits(self.config)
        self.layers = {name: self.manifest.layer(name) for name in self.manifest.layers}
        self.attention = self.manifest.attention_layers
        self.operands = {
            x.name: x for own in self.attention.values() for x in own.operands.values()
        }
        self.headers = read_headers(weight_files(folder))
        self.extra_headers = read_headers([inside(folder, EXTRAS)])
        for layer in self.layers.values():
            check_headers(self.headers, layer, layer.row_shapes(), self.manifest.dtype)
        for layer in (self.layers | self.operands).values():
            check_headers(self.extra_headers, layer, layer.extra_shapes(), self.manifest.dtype)
        self._check_for_strays()
        if (folder / INVENTORY).exists():
            self._check_inventory(inside(folder, INVENTORY))

    def float_names(self) -> list[str]:
        """The tensors that belong to no quantized layer."""
        layers = self.layers.items()
        ours = {f"{name}.{suffix}" for name, layer in layers for suffix in layer.row_shapes()}
        return [name for name in self.headers if name not in ours]

    def _check_for_strays(self) -> None:
        for name in self.float_names():
            owner, _, suffix = name.rpartition(".")
            if owner in self.layers:
                raise RefusedError(f"{owner}: {suffix} is no part of its scheme. {DAMAGED}")
        owners = self.layers | self.operands
        for name in self.extra_headers:
            owner, _, suffix = name.rpartition(".")
            layer = owners.get(owner.removesuffix(".witness"))
            if not layer or (layer.name == owner and suffix not in layer.extra_shapes()):
                raise RefusedError(f"{name} in {EXTRAS} is no part of any scheme. {DAMAGED}")

    def _inventory(self) -> dict[str, Any]:
        """What the manifest does not settle: a wrong number of heads changes no shape at all."""
        floats = {name: self.headers[name] for name in self.float_names()}
        tensors = {name: f"{each.dtype} {list(each.shape)}" for name, each in floats.items()}
        # Nor does int8 in place of fp8. Some tools write 128.0 again as 128.
        text = json.dumps(self.config["quantization_config"])
        text = json.dumps(json.loads(text, parse_int=float), sort_keys=True)
        digest = {"quantization_config": f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:16]}"}
        return {"config": fixed_values(self.config) | digest, "tensors": tensors}

    def _check_inventory(self, file: Path) -> None:
        written, found = read_json(file), self._inventory()
        if written.keys() != found.keys() or not all(type(v) is dict for v in written.values()):
            raise RefusedError(f"{file} is no inventory of format 1. {DAMAGED}")
        if change := next(_changes(written, found), None):
            raise RefusedError(f"{change}. {DAMAGED}")

    def write_inventory(self) -> None:
        text = json.dumps(self._inventory(), indent=1, sort_keys=True)
        (self.folder / INVENTORY).write_text(text + "\n", encoding="utf-8")
