"""Gives freed memory back to the system."""

import ctypes
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

_SECONDS_BETWEEN_RELEASES = 0.25
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Call this after each layer, or the process grows by about one weight for each.

    glibc puts small tensors that live on into the gaps that a layer's temporaries have left. The
    next layer's then no longer fit there, and the gaps stay resident.
    """
    if _TRIM:
        _TRIM(0)


def releasing_memory(work: Iterable[Any]) -> Iterator[Any]:
    """Releases it between items. That costs the next one time, so quick ones share a release."""
    released = time.monotonic()
    for item in work:
        yield item
        if time.monotonic() - released > _SECONDS_BETWEEN_RELEASES:
            release_freed_memory()
            released = time.monotonic()
