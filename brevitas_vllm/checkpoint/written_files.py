"""Which files in a checkpoint's folder are as we wrote them, and so may be deleted."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ..errors import RefusedError
from .digests import DIGESTS, file_digest
from .edits import EVALUATED
from .files import INDEX, read_record, write_record
from .headers import INVENTORY
from .provenance import PROVENANCE
from .schema import EXTRAS

WRITTEN = ".brevitas-vllm-files.json"
# These describe one checkpoint's tensors, and are of no use without them.
_RECORDS = {WRITTEN, EXTRAS, INVENTORY, DIGESTS, EVALUATED, PROVENANCE}
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_EARLIER_SUBFOLDER = "additional_chat_templates/"
# In a folder without the record, only these are certain to be the checkpoint's.
_ALWAYS_WRITTEN = re.compile(rf"{_WEIGHTS.pattern}|{re.escape(INDEX)}|config\.json")
# These came with the checkpoint too, unless the user has added or edited them.
_EARLIER_RELEASES = re.compile(
    rf"{_ALWAYS_WRITTEN.pattern}"
    r"|(generation|tokenizer|(video_)?(pre)?processor)_config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|tekken|vocab|chat_template)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model|[^/]+\.tiktoken"
    rf"|(chat_template|{_EARLIER_SUBFOLDER}[^/]+)\.jinja"
)


class _FileList(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    files: Mapping[str, str]  # their fingerprints


def _files_in(folder: Path) -> Iterator[str]:
    """By relative name. A link counts as a file, and is not followed."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            yield from (f"{path.name}/{name}" for name in _files_in(path))
        else:
            yield path.name


def _fingerprint(folder: Path, name: str) -> str:
    """Weights are too large to read again, and damaged ones are what an overwrite is for."""
    file = folder / name
    return f"{file.stat().st_size} bytes" if _WEIGHTS.fullmatch(name) else file_digest(file)


def record_written_files(folder: Path, unrecorded: str) -> None:
    names = sorted(set(_files_in(folder)) - _RECORDS - {unrecorded})
    write_record(folder / WRITTEN, _FileList(files={n: _fingerprint(folder, n) for n in names}))


class WrittenFiles:
    """The names are those of files that are in the folder, relative to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: Mapping[str, str] | None = None
        with suppress(RefusedError):
            self._files = read_record(folder / WRITTEN, _FileList).files

    def was_written(self, name: str) -> bool:
        if name in _RECORDS:
            return True
        return (
            bool(_EARLIER_RELEASES.fullmatch(name)) if self._files is None else name in self._files
        )

    def has_files_in(self, subfolder: str) -> bool:
        names = [_EARLIER_SUBFOLDER] if self._files is None else self._files
        return any(name.startswith(f"{subfolder}/") for name in (*_RECORDS, *names))

    def is_as_written(self, name: str) -> bool:
        """A file that the user has edited since is theirs."""
        if self._files is None:
            return name in _RECORDS or bool(_ALWAYS_WRITTEN.fullmatch(name))
        if name not in self._files:
            return name in _RECORDS
        is_file = (self._folder / name).is_file()
        return is_file and _fingerprint(self._folder, name) == self._files[name]


def written_bytes(folder: Path) -> int:
    """The size of the checkpoint, without the user's files beside it."""
    names = {*_RECORDS, *read_record(folder / WRITTEN, _FileList).files}
    return sum((folder / name).stat().st_size for name in names if (folder / name).is_file())
