"""Lets the caller tell a slow engine from a hung one.

Neither CPU time nor the log can: a hung rank spins, and vLLM keeps logging while it waits for one.
So a process writes a mark to the log whenever it gets a piece of work done. The log reaches the
caller from every worker on every machine, and the caller takes the marks out.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

MARK = b"<brevitas-vllm: working>\n"
_SECONDS_BETWEEN_MARKS = 0.25
_latest = 0.0


def beat() -> None:
    global _latest
    if (now := time.monotonic()) - _latest >= _SECONDS_BETWEEN_MARKS:
        _latest = now
        with suppress(OSError):
            os.write(2, MARK)


def beating(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        beat()
        return result

    return call


class BeatingOnTorchCalls(TorchFunctionMode):
    """For loading, in which every loader and every layer does its work through torch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            beat()
        return func(*args, **(kwargs or {}))
