"""Running a compiled loop on torch's own OpenMP threads.

A second pool would compete with torch's, whose threads spin for a while after each operator.
"""

import ctypes
import os
from array import array
from collections.abc import Callable, Iterable
from functools import cache
from typing import Protocol

import torch

_pool_owner: int | None = None


class Loop(Protocol):
    """A C function of one address. Threads that call it together share the work between them."""

    @property
    def address(self) -> int: ...

    @property
    def ctypes(self) -> Callable[[int], None]: ...


@cache
def _parallel() -> Callable[[int, int, int, int], None] | None:
    """The call behind `#pragma omp parallel`, which LLVM's and Intel's runtimes also export."""
    if os.name != "posix" or not torch.backends.openmp.is_available():
        return None
    # In the linker's order, so that a preloaded runtime wins here as it does for torch.
    for library in (None, torch._C.__file__):
        if entry := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            address, number = ctypes.c_void_p, ctypes.c_uint
            entry.argtypes, entry.restype = (address, address, number, number), None
            return entry  # type: ignore[no-any-return]
    return None


def _claim_pool() -> bool:
    """False in a fork of a process that used the pool: it would wait for threads it lacks."""
    global _pool_owner
    _pool_owner = _pool_owner or os.getpid()
    return _pool_owner == os.getpid()


def run(loop: Loop, fields: Iterable[int], threads: int = 1) -> None:
    """Call `loop` on int64s: a counter of the work taken, the number of threads, and `fields`."""
    record = array("q", (0, threads, *fields))
    address = record.buffer_info()[0]
    if threads > 1 and (parallel := _parallel()) and _claim_pool():
        parallel(loop.address, address, threads, 0)
    else:
        loop.ctypes(address)
