"""What Brevitas evaluated besides the tensors, and what has been edited since."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from .digests import file_digest
from .files import inside

EVALUATED = "brevitas/evaluated.json"
# Any other key counts, since each new model type brings keys of its own. The dtype is here because
# the manifest's decides, and the tokens because they only start and stop a text.
_NO_ARITHMETIC = {
    "_name_or_path",
    "transformers_version",
    "dtype",
    "torch_dtype",
    "use_cache",
    "initializer_range",
    "bos_token_id",
    "eos_token_id",
}
# These decide which token ids and pixels a model is given, and how its output is pooled.
INPUT_AND_POOLING_FILES = (
    "tokenizer.json",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.model.v*",
    "*.tiktoken",
    "*processor_config.json",
    "modules.json",
    "[0-9]_*/*",
)


def arithmetic_values(config: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """The values of a config that can change the model's output, by dotted path."""
    values: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and key != "quantization_config":
            values |= arithmetic_values(value, f"{path}{key}.")
        elif key not in _NO_ARITHMETIC:
            values[f"{path}{key}"] = value
    return values


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As vLLM applies `hf_overrides`: a sub-config is updated, and any other value is replaced."""
    merged = {**config, **overrides}
    for key in overrides.keys() & config.keys() - {"quantization_config"}:
        parts = config[key], overrides[key]
        if key.endswith("_config") and all(isinstance(part, Mapping) for part in parts):
            merged[key] = with_overrides(*parts)
    return merged


def _shown(values: Mapping[str, Any], key: str) -> str:
    text = repr(values[key]) if key in values else "not set"
    return text if len(text) <= 40 else f"{text[:37]}..."


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Between two configs. A key that is null differs from none, which would take a default."""
    before, after = arithmetic_values(old), arithmetic_values(new)
    for key in sorted(before.keys() | after.keys()):
        if (key in before, before.get(key)) != (key in after, after.get(key)):
            yield f"{key} ({_shown(before, key)}, now {_shown(after, key)})"


class Evaluated(BaseModel, frozen=True, extra="forbid", ser_json_inf_nan="constants"):
    format_version: Literal[1] = 1
    config: dict[str, Any]
    files: dict[str, str]  # their digests

    @classmethod
    def of(cls, folder: Path, config: Mapping[str, Any]) -> Self:
        found = {file for pattern in INPUT_AND_POOLING_FILES for file in folder.glob(pattern)}
        files = sorted(filter(Path.is_file, found))
        return cls(
            config=dict(config),
            files={file.relative_to(folder).as_posix(): file_digest(file) for file in files},
        )

    def edited_files(self, folder: Path) -> Iterator[str]:
        for name, digest in self.files.items():
            if not (file := inside(folder, name)).is_file():
                yield f"{name} (now missing)"
            elif file_digest(file) != digest:
                yield f"{name} (now other bytes)"
