"""What the processor offers, and the compilation of a loop for it."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numba
import torch
from numba.core.registry import cpu_target

from ..threads import Loop
from .memory import Decorator

# These are numba's target's, so `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can take some away.
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_HALF_CONVERSION = "+f16c" in _FEATURES
HAS_BFLOAT16_DOT = "+avx512bf16" in _FEATURES
INTEGER_DOT = "int8" if "+avx512vnni" in _FEATURES else "int16"
# Linux lets a process use AMX only once it has asked, which this call of torch's does.
HAS_AMX = {"+amx-bf16", "+amx-int8", "+avx512bf16"} <= {*_FEATURES} and torch.cpu._init_amx()
# A panel's rows fill two registers, and the sums of a block of tokens fill half of all registers.
LANES, WIDEST_BLOCK = (32, 8) if "+avx512f" in _FEATURES else (16, 4)

inline: Decorator = numba.njit(inline="always", error_model="numpy")
# LLVM vectorizes a sum of floats only if it may change their order.
in_any_order: Decorator = numba.njit(fastmath={"reassoc"}, error_model="numpy")


def compile_loop(function: Callable[..., None], name: str) -> Loop:
    """A C function that takes an int64 for each parameter."""
    # Numba names its cache files after the function, and watches only that one's file for changes.
    # One name for each variant also keeps workers that compile at once from mixing up their files.
    folder = Path(__file__).parent
    files = *sorted(folder.glob("*.py")), folder.with_name("panels.py")
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    function.__qualname__ = f"{name}_{HAS_AMX:d}_{digest[:8]}"
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    try:
        loop = numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError):
        # There is nowhere to write the cache.
        loop = numba.cfunc(signature, error_model="numpy")(function)
    return cast(Loop, loop)
