"""How a Triton program is started."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .storage_sizes import all_alike


def runs_on(device: torch.device) -> bool:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return (device.type == "cuda" or (interpreted and device.type == "cpu")) and bool(
        find_spec("triton")
    )


def launch(program: str, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
    from . import programs

    if all(grid):
        getattr(programs, program)[grid](**all_alike(arguments))


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and at a multiple of 16 bytes. For any other, Triton compiles another binary."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
