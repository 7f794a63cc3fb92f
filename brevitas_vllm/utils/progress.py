"""Tells the user what a long command is doing."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_ENTRIES = 60


@contextmanager
def progress_on_stderr() -> Iterator[Callable[[str], None]]:
    """A terminal has one line that changes. A log gets a line for each stage, up to any colon."""
    stages: list[str] = []

    def show(text: str) -> None:
        line.set_description_str(text)
        stage = text.partition(":")[0]
        if line.disable and stages[-1:] != [stage]:
            stages.append(stage)
            print(stage, file=sys.stderr, flush=True)

    with tqdm(bar_format="[{elapsed}] {desc}", disable=None, leave=False) as line:
        yield show


def progress_bar(items: Iterable[Any], what: str, unit: str) -> "tqdm[Any]":
    """For work that can take hours, and so also shows in a log."""
    if sys.stderr.isatty():
        return tqdm(items, what, unit=unit)
    seconds = _SECONDS_BETWEEN_LOG_ENTRIES
    return tqdm(items, what, unit=unit, delay=seconds, mininterval=seconds, maxinterval=seconds)
