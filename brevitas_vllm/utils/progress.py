"""Tells the user what a long command is doing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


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
