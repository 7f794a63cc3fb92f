"""What `quantize` records about a checkpoint's origin. Nothing that serves or verifies reads it."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from ..utils.folding import folded
from ..utils.user_files import write_whole
from .files import read_record

PROVENANCE = "brevitas/provenance.json"
# A text's losses are averaged over this many consecutive batches, which give its standard error.
BATCHES = 32
_WAY_OUT = "Remove it, and pass --original and --text."


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Losses(_Stored):
    perplexity: float
    batches: Annotated[list[float], Field(min_length=BATCHES, max_length=BATCHES)]


class RecordedPerplexity(_Stored):
    """The text itself is not stored, since it may be private."""

    text: str
    field: str | None
    sha256: str  # of the tokens, window by window
    original: Losses
    quantized: Losses


class Recipe(_Stored):
    """A preset, or the settings of a recipe for Brevitas' entry point."""

    preset: str | None = None
    bits: float | None = None
    methods: list[str] = []
    settings: dict[str, JsonValue] | None = None  # those that differ from Brevitas' defaults
    kept_in_float: list[str] = []

    def __str__(self) -> str:
        if self.preset is None:
            settings = (f"{key}: {json.dumps(x)}" for key, x in (self.settings or {}).items())
            return f"Brevitas' entry point, with {', '.join(settings) or 'its defaults'}"
        budget = f" at {self.bits:g} bits" if self.bits else ""
        return f"the preset {self.preset}{budget}, with {', '.join(self.methods) or 'rounding'}"


class RecordedCalibration(_Stored):
    """Neither the text nor its name is stored, since they may be private."""

    sha256: str  # of the tokens
    tokens: int


class Provenance(_Stored):
    format_version: Literal[1] = 1
    original: str
    revision: str | None = None
    # Earlier releases wrote none of the next five, and ignore them.
    commit: str | None = None  # of a model on Hugging Face
    sha256: str | None = None  # of the weights and the config of a model in a folder
    recipe: Recipe | None = None
    calibration: RecordedCalibration | None = None
    versions: dict[str, str] = {}
    perplexity: RecordedPerplexity | None = None

    @property
    def hub_name(self) -> str | None:
        return self.original if self.commit else None

    def lines(self) -> Iterator[str]:
        """For `inspect` and the model card. They have no local path."""
        if self.commit:
            yield f"Source: {self.original} at commit {self.commit}"
        elif self.sha256:
            yield f"Source: a folder, whose weights and config have the SHA-256 {self.sha256}"
        if self.recipe is None:
            return
        yield f"Recipe: {self.recipe}"
        if kept := self.recipe.kept_in_float:
            yield f"Kept in float: {', '.join(folded(kept))}"
        if text := self.calibration:
            yield f"Calibration: {text.tokens:,} tokens with the SHA-256 {text.sha256}"
        else:
            yield f"Calibration: {'none' if self.recipe.preset else 'the data set of the recipe'}"
        yield f"Made with: {', '.join(map(' '.join, self.versions.items()))}"

    def write(self, folder: Path) -> None:
        """The folder may be in place by now, so the file must appear whole."""
        write_whole(folder / PROVENANCE, f"{self.model_dump_json(indent=2)}\n".encode())


def stored_name(name: str, folder: Path) -> str:
    """A path becomes relative to the checkpoint, and starts with a dot. A hub's name never does."""
    if not os.path.exists(name):  # noqa: PTH110
        return name
    # A file keeps its own name even if it is a link, since the suffix says how to read it.
    path = Path(name)
    real = path.parent.resolve() / path.name if path.is_file() else path.resolve()
    return os.path.relpath(real, folder.resolve())


def resolved_name(stored: str, folder: Path) -> str:
    return os.path.normpath(folder.resolve() / stored) if stored.startswith(".") else stored


def read_provenance(folder: Path, way_out: str = _WAY_OUT) -> Provenance | None:
    file = folder / PROVENANCE
    return read_record(file, Provenance, way_out) if file.exists() else None
