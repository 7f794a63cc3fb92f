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

# The bytes that come before a record's own fields; see `run`.
HEADER = 32
# Below this many products, waking the other threads takes longer than the work.
_PARALLEL_PRODUCTS = 1 << 17
_pool_owner: int | None = None


class Loop(Protocol):
    """A C function. If it takes one address, threads that call it at once share the work."""

    @property
    def address(self) -> int: ...

    @property
    def ctypes(self) -> Callable[[int], None]: ...


@cache
def _parallel() -> Callable[[int, int, int, int], None] | None:
    """The call behind `#pragma omp parallel`, which LLVM's and Intel's runtimes also export."""
    if os.name != "posix" or not torch.backends.openmp.is_available():
        return None
    # Search in the dynamic linker's order, so that a preloaded OpenMP runtime wins, as for torch.
    for library in (None, torch._C.__file__):
        if entry := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            address, number = ctypes.c_void_p, ctypes.c_uint
            entry.argtypes, entry.restype = (address, address, number, number), None
            return entry  # type: ignore[no-any-return]
    return None


def _claim_pool() -> bool:
    """Whether this process may use the OpenMP pool.

    A fork of a process that used the pool may not: it would wait for threads that it does not have.
    """
    global _pool_owner
    _pool_owner = _pool_owner or os.getpid()
    return _pool_owner == os.getpid()


def threads_for(products: int) -> int:
    return torch.get_num_threads() if products >= _PARALLEL_PRODUCTS else 1


def run(loop: Loop, fields: Iterable[int], threads: int = 1) -> None:
    """Calls `loop` with the address of an int64 array.

    The array has the number of threads, three counters by which they share the work, and `fields`.
    """
    record = array("q", (threads, 0, 0, 0, *fields))
    address = record.buffer_info()[0]
    if threads > 1 and (parallel := _parallel()) and _claim_pool():
        parallel(loop.address, address, threads, 0)
    else:
        loop.ctypes(address)
