"""An ordinary transformers checkpoint, which is not quantized."""

import tempfile
import weakref
from collections.abc import Mapping
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING

from ..errors import RefusedError
from ..refusals import REFUSALS
from .digests import file_digest, json_digest
from .dtypes import DTYPES
from .edits import arithmetic_values
from .files import VISIBLE, TensorHeader, read_headers, read_json, refuse_brevitas_export
from .limits import check_limits
from .pretrained import DAMAGED_MODEL, PretrainedModel
from .schema import Layer

OLDER_WEIGHTS = "pytorch_model*.bin"
# `verify` holds no model with more weights than this in memory, and keeps only some of its rows.
LARGE_MODEL = 1 << 25


def _is_decoder_only(config: Mapping[str, Any]) -> bool:
    """A class that transformers does not have says nothing, so it passes here."""
    names = map(str, config.get("architectures") or ())
    classes = [getattr(transformers, name, object) for name in names]
    generates = all(each.can_generate() for each in classes if hasattr(each, "can_generate"))
    return generates and not config.get("is_encoder_decoder")


class FloatCheckpoint:
    """It has the attributes of a `Checkpoint` that choosing a TP size and a dtype need."""

    def __init__(self, folder: Path) -> None:
        refuse_brevitas_export(folder)
        self.folder, self.config = folder, read_json(folder / "config.json", DAMAGED_MODEL)
        check_limits(self.config)
        model_type = str(self.config.get("model_type"))
        if model_type not in CONFIG_MAPPING:
            raise REFUSALS["remote-code"].error(str(folder), model_type=model_type)
        if not _is_decoder_only(self.config):
            raise REFUSALS["not-decoder-only"].error(str(folder))
        self.layers: dict[str, Layer] = {}
        self.headers = self._read_headers()
        dtype = str(self.config.get("dtype") or self.config.get("torch_dtype") or "float32")
        if dtype not in DTYPES:
            raise REFUSALS["dtype"].error(str(folder), dtype=dtype)
        self.dtype = DTYPES[dtype]

    def _read_headers(self) -> dict[str, TensorHeader]:
        # Some repositories have the same tensors twice, in files for two different loaders.
        files = (read_headers([file], DAMAGED_MODEL) for file in sorted(self.folder.glob(VISIBLE)))
        headers = {name: header for each in files for name, header in each.items()}
        if stray := next((x for x in headers if x.endswith((".weight_packed", ".qweight"))), None):
            raise RefusedError(
                f"{self.folder} has the quantized tensor {stray}, but its config.json has no "
                "quantization_config. Restore the file that was saved with these weights."
            )
        return headers

    @cached_property
    def identity(self) -> str:
        """The same for two copies of a checkpoint, wherever they are."""
        files = sorted(self.folder.glob(VISIBLE)) or sorted(self.folder.glob(OLDER_WEIGHTS))
        return json_digest([arithmetic_values(self.config), list(map(file_digest, files))])

    def edits(self) -> list[str]:
        """A float checkpoint has no record of an earlier state, and is verified as it is now."""
        return []

    def unchecked(self) -> list[str]:
        return []

    def float_names(self) -> list[str]:
        return list(self.headers)

    def load_model(self, dtype: torch.dtype | None = None) -> Any:
        """A large model's weights stay in their files, and are read as they are needed."""
        model, dtype = PretrainedModel(str(self.folder)), dtype or self.dtype
        # Both vLLM and transformers skip tensors that only training or speculation needs.
        if sum(prod(each.shape) for each in self.headers.values()) <= LARGE_MODEL:
            return model.load(dtype, allow_unused=True)
        converted = tempfile.TemporaryDirectory()
        loaded = model.load(dtype, allow_unused=True, offload_to=Path(converted.name))
        weakref.finalize(loaded, converted.cleanup)
        return loaded
