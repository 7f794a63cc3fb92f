"""Gives freed memory back to the system."""

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Call this after each layer, or the process grows by about one weight for each.

    glibc puts small tensors that live on into the gaps that a layer's temporaries have left. The
    next layer's then no longer fit there, and the gaps stay resident.
    """
    if _TRIM:
        _TRIM(0)
