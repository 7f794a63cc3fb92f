"""Gives freed memory back to the system."""

import ctypes
import sys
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


def releasing_memory(work: Iterable[Any]) -> Iterator[Any]:
    """Releases it after each item. That takes time, since the next item gets its pages anew."""
    for item in work:
        yield item
        release_freed_memory()
