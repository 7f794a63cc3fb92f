"""A report's files in a folder that may also hold an earlier report, and files of the user's."""

import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ..errors import RefusedError
from ..utils.user_files import keep_aside, replacing

_HEAD_BYTES = 4096
_OUTDATED = (
    "A later run into this folder has not written its report: it failed early, was stopped, or is "
    "still running. The report here is that of an earlier run.\n"
)


def outdated_marker(record: Path) -> Path:
    """While this file exists, the record beside it is not that of the latest run."""
    return record.with_name(f"{record.name}.outdated")


@dataclass(frozen=True)
class ReportFiles:
    # For each file, how it begins if any release wrote it. The first is the JSON record.
    signatures: Mapping[str, str]

    def record(self, folder: Path) -> Path:
        return folder / next(iter(self.signatures))

    def _is_users(self, file: Path) -> bool:
        if not file.is_file():
            return os.path.lexists(file)
        with file.open("rb") as opened:
            head = opened.read(_HEAD_BYTES).decode(errors="replace")
        return not re.match(self.signatures[file.name], head, re.DOTALL)

    def prepare(self, folder: Path) -> None:
        """Call this first. The earlier report stays, but must not stand for this run."""
        if (record := self.record(folder)).exists() and not self._is_users(record):
            outdated_marker(record).write_text(_OUTDATED, "utf-8")
        for name in self.signatures:
            if self._is_users(folder / name):
                raise RefusedError(
                    f"{folder / name} is not from a report of brevitas-vllm, and the report would "
                    "replace it. Move it away, or give --report another folder."
                )
        folder.mkdir(parents=True, exist_ok=True)
        # A folder that cannot be written to must show now, and not after hours of work.
        tempfile.TemporaryFile(dir=folder).close()

    def write(self, folder: Path, texts: Mapping[str, str]) -> None:
        """No file is replaced until all are written. The record is replaced last."""
        with ExitStack() as stack:
            for name in self.signatures:
                partial = stack.enter_context(replacing(folder / name))
                partial.write_text(texts[name], "utf-8", "backslashreplace")
            # Such a file can only have appeared during the run.
            for file in filter(self._is_users, (folder / name for name in self.signatures)):
                keep_aside(file, file)
        outdated_marker(self.record(folder)).unlink(missing_ok=True)
