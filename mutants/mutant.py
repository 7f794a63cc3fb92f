"""A fault, as an edit of our source or of vLLM's."""

import os
import shutil
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import brevitas_vllm


@dataclass(frozen=True)
class Mutant:
    kind: str
    case: str
    file: str | None  # inside our package, unless it begins with "vllm/"
    old: str
    new: str
    tests: str | None = None  # the tests to run, if they are not the case's own
    at: str = ""  # A regular expression for the site and stage that a failure must begin with.
    workload: str | None = None  # This one must catch it, and the short one must not.

    @property
    def is_in_vllm(self) -> bool:
        return bool(self.file and self.file.startswith("vllm/"))

    def mutated(self) -> str:
        """The file's new text."""
        assert self.file
        folder = _vllm().parent if self.is_in_vllm else Path(brevitas_vllm.__file__).parent
        text = (folder / self.file).read_text(encoding="utf-8")
        if (count := text.count(self.old)) != 1:
            raise ValueError(f"{self.file} has {self.old!r} {count} times, and not once")
        return text.replace(self.old, self.new)

    def plant(self, packages: Path) -> None:
        """`packages` goes first on Python's path, and already has a copy of ours."""
        if not self.file:
            return
        if self.is_in_vllm:
            shutil.copytree(_vllm(), packages / "vllm", copy_function=os.symlink)
        file = (packages if self.is_in_vllm else packages / "brevitas_vllm") / self.file
        # Writing through the link would change the installed vLLM.
        file.unlink()
        file.write_text(self.mutated(), encoding="utf-8")


def _vllm() -> Path:
    return Path(str(distribution("vllm").locate_file("vllm")))


def followed_by(line: str, *more: str, indent: int = 8) -> tuple[str, str]:
    """An edit that keeps `line`, and adds others after it."""
    return line, f"\n{' ' * indent}".join([line, *more])
