"""The checkpoint that an engine serves: its manifest, its files, and vLLM's names for it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoint.digests import DIGESTS, read_digests
from ..checkpoint.dtypes import DTYPES
from ..checkpoint.edits import EVALUATED
from ..checkpoint.files import read_headers, read_json, refuse_pattern
from ..checkpoint.headers import INVENTORY, CheckpointHeaders
from ..checkpoint.hub import model_file
from ..checkpoint.reader import Checkpoint, TensorFiles
from ..checkpoint.schema import DAMAGED, EXTRAS, Layer, Manifest
from ..errors import RefusedError
from ..models.architectures import architecture_of
from ..models.names import expert_of, rename
from ..refusals import REFUSALS
from ..vllm_utils.row_order_probe import label_of, row_order_probe

# Some models fuse these without listing them in `packed_modules_mapping`.
_USUAL_FUSIONS = {"gate_up_proj": ["gate_proj", "up_proj"]}
# vLLM builds a draft model under this prefix.
_DRAFT = "draft_model."
# These keys of config.json say only where the file came from.
_PROVENANCE = {"_name_or_path", "transformers_version"}


class ServedCheckpoint:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        # vLLM tells us these after it has made the config.
        self.model = ""
        self.revision: str | None = None
        self.download_dir: str | None = None
        self.hf_config_path: str | None = None
        self.hf_overrides: Mapping[str, Any] = {}
        # Once its model is built, any further layers are those of a draft.
        self.is_built = False
        # From each name that vLLM may use for a quantized layer to the checkpoint's name.
        self._names = {name: name for name in manifest.layers}
        self._extras: TensorFiles | None = None
        self._config: dict[str, Any] | None = None
        self._labelled = list(manifest.layers)
        self._labels = {name: label for label, name in enumerate(self._labelled)}

    @cached_property
    def has_quantized_experts(self) -> bool:
        return any(expert_of(name) is not None for name in self.manifest.layers)

    def add_prefixes(self, config: dict[str, Any]) -> None:
        """Some models build a layer with a prefix that is neither its path nor any mapped name."""
        rules = architecture_of(self.manifest.model_type).vllm_prefixes.rules(config)
        self._names |= {rename(name, rules) or name: name for name in self.manifest.layers}

    def add_renamed(self, hf_to_vllm_mapper: Any) -> None:
        """Earlier names stay valid, because each nested model applies a mapper of its own."""
        for name, original in list(self._names.items()):
            for renamed in hf_to_vllm_mapper.apply_list([f"{name}.weight"]):
                self._names[renamed.removesuffix(".weight")] = original

    def checkpoint_names(self, names: Sequence[str]) -> list[str]:
        """The checkpoint's names for these layers of vLLM, or nothing if none is quantized."""
        names = [name.removeprefix(_DRAFT) for name in names]
        if not any(name in self._names for name in names):
            return []
        return [self._names.get(name, name) for name in names]

    def layers_in(self, prefix: str, packed_modules_mapping: Mapping[str, list[str]]) -> list[str]:
        """The checkpoint's layers that make up a vLLM layer: for `qkv_proj`, usually three."""
        parent, dot, last = prefix.rpartition(".")
        parts = [last]
        # The layer may be fused on disk already, as phi3's `qkv_proj` is.
        if prefix.removeprefix(_DRAFT) not in self._names:
            parts = {**_USUAL_FUSIONS, **packed_modules_mapping}.get(last, parts)
        return self.checkpoint_names([parent + dot + part for part in parts])

    def probes(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """A row-order probe for each of a quantized layer's tensors, and one named `weight`."""
        layer, label = self.manifest.layer(name), self._labels[name]
        for suffix, width in (layer.row_widths() | {"weight": layer.in_features}).items():
            yield f"{name}.{suffix}", row_order_probe(layer.out_features, width, label)

    def layer_of_probe(self, probe: Tensor) -> Layer:
        return self.manifest.layer(self._labelled[label_of(probe)])

    def _file(self, name: str) -> Path | None:
        return model_file(self.model, name, self.revision, self.download_dir)

    def _needed_file(self, name: str) -> Path:
        if (file := self._file(name)) is None:
            raise RefusedError(f"{self.model} has no {name}. {DAMAGED}")
        return file

    def headers(self) -> CheckpointHeaders:
        """For a model on a hub, this works only once vLLM has downloaded the weights."""
        for name in EXTRAS, INVENTORY, DIGESTS, EVALUATED:
            self._file(name)
        folder = self._needed_file("config.json").parent
        # vLLM has already read this file, so the model has it.
        other = self.hf_config_path and model_file(
            self.hf_config_path, "config.json", self.revision
        )
        return CheckpointHeaders(folder, other.parent if other else None, self.hf_overrides)

    def check_folder(self) -> None:
        # For a model in object storage, vLLM keeps the small files in a folder under this one.
        if Path(self.model).parent.name == "model_streamer" and not self._file(EXTRAS):
            raise REFUSALS["object-storage"].error("--model")
        refuse_pattern(self.model)
        CheckpointHeaders(Path(self.model))

    def keep_config(self) -> None:
        """A folder may be written again while it is served, so remember what it said at first."""
        if self.model and Path(self.model).is_dir():
            self._config = read_json(self._needed_file("config.json"))

    def replacement(self, model: str, revision: str | None) -> "ServedCheckpoint":
        """Opens a checkpoint for a reload, in which vLLM keeps the layers of the first config."""
        served = self._config or read_json(self._needed_file("config.json"))
        self._config, other = served, ServedCheckpoint(self.manifest)
        other.model, other.revision, other.download_dir = model, revision, self.download_dir
        new = read_json(other._needed_file("config.json"))
        for key in sorted((served.keys() | new.keys()) - _PROVENANCE):
            if served.get(key) != new.get(key):
                raise REFUSALS["reload-other-config"].error(model, key=key)
        if Path(model).is_dir():
            refuse_pattern(model)
            # Damage that is found now leaves the engine with its old weights.
            Checkpoint(Path(model)).check_digests()
        return other

    def replace_files(self, model: str, revision: str | None) -> None:
        self.model, self.revision, self._extras = model, revision, None

    def read_extras(self, layer: Layer) -> dict[str, Tensor]:
        """The layer's tensors that do not go through vLLM's loader, such as static scales."""
        shapes = layer.extra_shapes()
        if not shapes:
            return {}
        if self._extras is None:
            headers = read_headers([self._needed_file(EXTRAS)])
            self._extras = TensorFiles(headers, read_digests(self._file(DIGESTS)))
        return self._extras.read_layer(layer, shapes, DTYPES[self.manifest.dtype])
