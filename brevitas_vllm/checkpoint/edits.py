"""What Brevitas evaluated besides the tensors, and what has been edited since."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from .digests import file_digest, json_digest
from .files import inside, read_json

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
# These decide which token ids and pixels a model is given, and how its output is pooled. A loader
# looks for them by name, so it matters if one appears.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tekken.json", "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model"),
)
_OTHER_FILES = "*processor_config.json", "modules.json", "sentence_*_config.json"
FOUND_BY_NAME = *_TOKENIZER_FILES, *_OTHER_FILES
# The others are read only if one of those names them.
_VOCABULARY_FILES = "*.model", "*.model.v*", "*.tiktoken"
INPUT_AND_POOLING_FILES = *FOUND_BY_NAME, *_VOCABULARY_FILES, "[0-9]_*/*"
# These keys of tokenizer_config.json change what a model is asked, and not a text's token ids.
_NO_TOKEN_IDS = "chat_template", "model_max_length"


def _names_in(folder: Path, patterns: Iterable[str]) -> list[str]:
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    return sorted(file.relative_to(folder).as_posix() for file in files)


def has_tokenizer(names: Iterable[str]) -> bool:
    """Whether a folder with these files has one, whole or not."""
    patterns = *_TOKENIZER_FILES, *_VOCABULARY_FILES
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _digest(file: Path) -> str:
    if file.name != "tokenizer_config.json":
        return file_digest(file)
    return json_digest({k: v for k, v in read_json(file).items() if k not in _NO_TOKEN_IDS})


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
        names = _names_in(folder, INPUT_AND_POOLING_FILES)
        return cls(config=dict(config), files={name: _digest(folder / name) for name in names})

    def edited_files(self, folder: Path) -> Iterator[str]:
        for name, digest in self.files.items():
            if not (file := inside(folder, name)).is_file():
                yield f"{name} (now missing)"
            elif _digest(file) != digest:
                yield f"{name} (now other bytes)"
        # A checkpoint that was exported without a tokenizer has to get one later.
        had_tokenizer = self.files.keys() & set(_TOKENIZER_FILES)
        present = _names_in(folder, FOUND_BY_NAME if had_tokenizer else _OTHER_FILES)
        yield from (f"{name} (added)" for name in present if name not in self.files)
