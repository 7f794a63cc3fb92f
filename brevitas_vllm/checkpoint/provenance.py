"""What `quantize` records about a checkpoint's origin. Nothing that serves or verifies reads it."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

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


class Provenance(_Stored):
    format_version: Literal[1] = 1
    original: str
    revision: str | None = None
    perplexity: RecordedPerplexity | None = None

    def write(self, folder: Path) -> None:
        """The folder may be in place by now, so the file must appear whole."""
        partial = (folder / PROVENANCE).with_suffix(".partial")
        partial.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
        partial.replace(folder / PROVENANCE)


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


def read_provenance(folder: Path) -> Provenance | None:
    file = folder / PROVENANCE
    return read_record(file, Provenance, _WAY_OUT) if file.exists() else None
