"""Prints lines that may quote a user's files."""

from collections.abc import Iterable
from typing import TextIO

from .secrets import hidden
from .text import printable


def print_lines(lines: Iterable[object], file: TextIO | None = None) -> None:
    shown = (printable(hidden(str(line)), keep="") for line in lines)
    print(*shown, sep="\n", file=file, flush=True)
