"""How a Triton program is started, and with which tiles."""

import json
import os
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Tiles are chosen by the number of tokens. These are the ranges' upper ends; the last range also
# covers any larger batch.
RANGES = 16, 64, 2048
FIELDS = "block_tokens", "block_rows", "block_columns", "num_warps", "num_stages"
# For GPUs that are not in tuned.json. These fit the smallest target's 64 KiB of shared memory.
DEFAULT_TILES = {
    "scaled_matmul": [(16, 32, 256, 4, 3), (64, 64, 128, 4, 3), (128, 128, 128, 8, 2)],
    "decode_matmul": [(16, 32, 128, 4, 3), (64, 64, 64, 4, 3), (128, 128, 64, 8, 2)],
}
TUNED = Path(__file__).with_name("tuned.json")


def runs_on(device: torch.device) -> bool:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return (device.type == "cuda" or (interpreted and device.type == "cpu")) and bool(
        find_spec("triton")
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"


@cache
def tiles_of(device: torch.device) -> dict[str, list[Any]]:
    tuned = json.loads(TUNED.read_bytes()).get(device_name(device), {})
    return {program: list(tuned.get(program, tiles)) for program, tiles in DEFAULT_TILES.items()}


def tile(program: str, tokens: int, device: torch.device) -> dict[str, int]:
    at = sum(tokens > most for most in RANGES[:-1])
    return dict(zip(FIELDS, tiles_of(device)[program][at], strict=True))


def launch(program: str, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
    from . import programs

    if all(grid):
        getattr(programs, program)[grid](**arguments)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and at a multiple of 16 bytes. For any other, Triton compiles another binary."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
