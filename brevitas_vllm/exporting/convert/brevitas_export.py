"""Brevitas' own export: its tensors under our names, and the empty model of its config.json."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ...checkpoint.files import inside, read_headers, read_json, weight_files
from ...checkpoint.limits import check_limits
from ...checkpoint.reader import TensorFiles
from ...checkpoint.rebuild import empty_model, names_in_model
from ...checkpoint.writer import write_config
from ...errors import RefusedError
from ...models.architectures import architecture_of
from ...models.configs import Config
from ...models.implied import with_implied_values
from ...models.names import EXPERTS_FROM_W123, rename
from ...refusals import REFUSALS
from .context import DAMAGED


def layer_name(path: str) -> str:
    """Each of Brevitas' wrappers calls what it wraps `layer`."""
    return re.sub(r"(\.layer)+$", "", path)


def _read_config(folder: Path) -> Config:
    file = inside(folder, "config.json")
    config = read_json(file, DAMAGED)
    check_limits(config)
    if not isinstance(config.get("model_type"), str) or config.get("quantization_config"):
        raise RefusedError(
            f"{file} has a quantization_config or no model_type, unlike the one that Brevitas "
            f"wrote. {DAMAGED}"
        )
    if config["model_type"] == "baichuan":
        raise REFUSALS["converted-baichuan"].error(str(file))
    return config


class BrevitasExport:
    """Each tensor can be taken once, and what is left belongs to no quantized layer."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        """transformers reads the config from `scratch`, where it names no code."""
        config = _read_config(folder)
        self.model_type: str = config["model_type"]
        self.architecture = architecture_of(self.model_type)
        self._files = TensorFiles(read_headers(weight_files(folder, DAMAGED), DAMAGED))
        self._rules = [*EXPERTS_FROM_W123, *self.architecture.stored.rules(config)]
        tying = {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}
        self.config = self.architecture.stored.translate(config) | tying
        self.config.pop("auto_map", None)
        write_config(self.config, scratch)
        self.model: Any = empty_model(scratch, self.architecture, torch.bfloat16)
        self.config = with_implied_values(self.config, self.model.config)
        self._modules = dict(self.model.named_modules(remove_duplicate=False))
        self.left = self._name_tensors()
        paths = {module: path for path, module in self._modules.items()}
        self.head = self.stored_name(
            self.architecture.head or paths[self.model.get_output_embeddings()]
        )
        self.is_tied = bool(getattr(self.model.config, "tie_word_embeddings", False))
        embedding = self.model.get_input_embeddings()
        weights = (name for name in self.left if name.endswith(".weight"))
        found = (name for name in weights if embedding in self.modules(name.rpartition(".")[0]))
        self.embedding_name = next(found, "")
        self._embedding = self.left.get(self.embedding_name)

    def _name_tensors(self) -> dict[str, str]:
        """Maps our names to the saved ones, which may be the legacy names of the model type."""
        transforms = (
            [] if self.architecture.stored.config else get_model_conversion_mapping(self.model)
        )
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        names = {}
        for saved in self._files.names():
            is_live = saved.rpartition(".")[0] in self._modules
            live = saved if is_live else rename_source_key(saved, renamings, [])[0]
            if name := self.stored_name(live):
                names[name] = saved
        return names

    def stored_name(self, live: str) -> str | None:
        """The checkpoint's name for a module or tensor, or None if it is left out."""
        return rename(live, self._rules)

    def modules(self, name: str) -> list[nn.Module]:
        """The model's modules for a layer of the checkpoint. A fused layer may have several."""
        paths = names_in_model(self.model, self.architecture, name)
        return [self._modules[path] for path in paths if path in self._modules]

    def paths(self, name: str) -> list[str]:
        return list(names_in_model(self.model, self.architecture, name))

    def has_bias(self, name: str) -> bool:
        return any(getattr(module, "bias", None) is not None for module in self.modules(name))

    def may_stay_wide(self, name: str) -> bool:
        """Whether a 16-bit model has this tensor in float32, as some routers are."""
        owner, _, suffix = name.rpartition(".")
        tensors = (getattr(module, suffix, None) for module in self.modules(owner))
        return any(isinstance(t, Tensor) and t.dtype == torch.float32 for t in tensors)

    def peek(self, name: str) -> Tensor:
        """Read a tensor without taking it. A tied head without a weight gets the embedding's."""
        owner, _, suffix = name.rpartition(".")
        is_head = self.is_tied and (layer_name(owner), suffix) == (self.head, "weight")
        if (saved := self.left.get(name, self._embedding if is_head else None)) is None:
            raise RefusedError(f"{name} is missing from the weights. {DAMAGED}")
        tensor = self._files.read(saved)
        if saved == self._embedding and self.architecture.trims_embedding:
            return tensor[: self.model.config.vocab_size]
        return tensor

    def take(self, name: str) -> Tensor:
        tensor = self.peek(name)
        self.left.pop(name, None)
        return tensor

    def untie(self) -> None:
        """Give the head its own copy of the embedding's weight."""
        if self.is_tied and self._embedding:
            self.left.setdefault(f"{self.head}.weight", self._embedding)

    def head_is_embedding(self) -> bool:
        """Fused rotations untie the head, and leave the config saying otherwise."""
        name, saved = f"{self.head}.weight", self._embedding
        if not self.is_tied or name not in self.left or saved is None:
            return self.is_tied
        return torch.equal(self.peek(name), self._files.read(saved))
