"""Limits the time that an engine spends on probing each of vLLM's kernels.

Humming compiles some 30 binaries for each shape of a layer, which can take minutes in all.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .timing import of_the_first_rank

SECONDS = 60
_spent: dict[str, float] = defaultdict(float)


def fault_within_budget(
    kernel: str, key: str, folder: Path | None, probe: Callable[[], str | None]
) -> str | None:
    """A probe that has begun runs to its end. `key` stands for the kernel and the matmul.

    What is left out stays so on every rank and, by a file in `folder`, in later engines. Those find
    the binaries compiled, so they would get further, and then choose other kernels.
    """
    file = folder / f"{key}.unprobed" if folder else None
    is_over = _spent[kernel] >= SECONDS or bool(file and file.exists())
    if of_the_first_rank(f"{key}.unprobed", is_over):
        if file:
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch()
        way_out = f"To probe it, force the kernel{f', or delete {file}' if file else ''}"
        return (
            f"it was not probed, since its other probes took over {SECONDS} s at a start. {way_out}"
        )
    start = time.monotonic()
    try:
        return probe()
    finally:
        _spent[kernel] += time.monotonic() - start
