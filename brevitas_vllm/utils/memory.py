"""Gives freed memory back to the system."""

import ctypes
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Call this after each layer, or the process grows by about one weight for each.

    glibc puts small tensors that live on into the gaps that a layer's temporaries have left. The
    next layer's then no longer fit there, and the gaps stay resident.
    """
    if _TRIM:
        _TRIM(0)


def releasing_memory(work: Iterable[Any], seconds_between: float = 0) -> Iterator[Any]:
    """Releases freed memory after each item, or at most once in `seconds_between`.

    A release slows the next item, so an interval saves time if there are many quick ones. But the
    peak then depends on the CPU's speed, because a faster one leaves more gaps in each interval.
    """
    released = time.monotonic()
    for item in work:
        yield item
        if time.monotonic() - released >= seconds_between:
            release_freed_memory()
            released = time.monotonic()
