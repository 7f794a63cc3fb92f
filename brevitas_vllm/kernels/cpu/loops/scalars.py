"""Reading and writing single numbers, in forms that LLVM can vectorize."""

from typing import Any

import numpy as np

from .memory import pointer, reinterpret
from .target import inline


@inline
def from_bfloat16(bits: Any) -> Any:
    return reinterpret(np.uint32(np.uint32(bits) << np.uint32(16)), np.float32)


@inline
def to_bfloat16(value: Any) -> Any:
    """The bits of the nearest bfloat16, with ties rounded to even."""
    bits = reinterpret(np.float32(value), np.uint32)
    nearest = np.uint32(bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1)))
    return np.uint16(nearest >> np.uint32(16)) if value == value else np.uint16(0x7FFF)


@inline
def read(address: int, index: int, wide: int) -> Any:
    """An element of a float32 tensor if `wide`, and otherwise of a bfloat16 one."""
    if wide:
        return pointer(address, np.float32)[index]
    return from_bfloat16(pointer(address, np.uint16)[index])
