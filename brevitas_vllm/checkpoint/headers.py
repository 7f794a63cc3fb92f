"""Checks that a checkpoint's files hold the tensors that it calls for, without reading any."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from .digests import DIGESTS, HAS_DIGESTS, file_digest, json_digest, read_digests
from .edits import EVALUATED, Evaluated, arithmetic_values, differences, with_overrides
from .files import (
    TensorHeader,
    inside,
    read_headers,
    read_json,
    read_metadata,
    read_record,
    refuse_brevitas_export,
    weight_files,
    write_record,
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

    def __init__(
        self,
        folder: Path,
        config_folder: Path | None = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        being_written: bool = False,
    ) -> None:
        """`config_folder` and `overrides` are vLLM's `hf_config_path` and `hf_overrides`."""
        if not being_written and (folder / INCOMPLETE).exists():
            raise RefusedError(f"{folder} was never finished. Remove it, and export again.")
        self.folder, self.config_folder = folder, config_folder or folder
        stored = read_json(inside(self.config_folder, "config.json"))
        self.config = with_overrides(stored, overrides or {})
        self.manifest = _read_manifest(self.config_folder, self.config)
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
        if HAS_DIGESTS in read_metadata(folder / EXTRAS) and not being_written:
            for name in DIGESTS, EVALUATED:
                if not (folder / name).exists():
                    raise RefusedError(f"{folder / name} is missing. {DAMAGED}")
        # Each of these is None for a checkpoint from a release that did not store it.
        self.digests = read_digests(inside(folder, DIGESTS))
        record = inside(folder, EVALUATED)
        self.evaluated = read_record(record, Evaluated) if record.exists() else None
        self._check_names_of_digests()

    def edited_keys(self) -> list[str]:
        return list(differences(self.evaluated.config, self.config)) if self.evaluated else []

    def edits(self) -> list[str]:
        """The keys of the config and the files that are no longer as Brevitas evaluated them."""
        files = self.evaluated.edited_files(self.folder) if self.evaluated else ()
        return [*self.edited_keys(), *files]

    def unchecked(self) -> Iterator[str]:
        if not self.digests:
            yield (
                "The checkpoint is from a release that stored no digests, so its bytes could not "
                "be checked, nor its config for edits. Export it again to have both checked."
            )

    def notes(self) -> Iterator[str]:
        """For a command that takes the checkpoint as it is now."""
        yield from self.unchecked()
        if edits := self.edits():
            yield f"Brevitas evaluated this model before these edits: {', '.join(edits)}."

    @cached_property
    def identity(self) -> str:
        """The same for two copies of a checkpoint, wherever they are."""
        files = [*weight_files(self.folder), self.folder / EXTRAS]
        tensors = self.digests.tensors if self.digests else list(map(file_digest, files))
        return json_digest([arithmetic_values(self.config), tensors])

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

    def _check_names_of_digests(self) -> None:
        names = self.headers.keys() | self.extra_headers.keys()
        if self.digests and (odd := names ^ self.digests.tensors.keys()):
            problem = "was not written with this checkpoint" if min(odd) in names else "is missing"
            raise RefusedError(f"{min(odd)} {problem}. {DAMAGED}")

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

    def write_records(self) -> None:
        """Call this last, once all other files are in the folder."""
        write_record(self.folder / EVALUATED, Evaluated.of(self.folder, self.config))
        text = json.dumps(self._inventory(), indent=1, sort_keys=True)
        (self.folder / INVENTORY).write_text(text + "\n", encoding="utf-8")
