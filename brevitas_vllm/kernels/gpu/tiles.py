"""The tiles of the Triton matmuls on each architecture, and how a small layer fills the device."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..base import size_class

TUNED = Path(__file__).with_name("tuned.json")
# The program that finishes a tile reads each split's sums, which soon costs more than it gains.
_MOST_SPLITS = 16


@dataclass(frozen=True)
class Tile:
    block_tokens: int
    block_rows: int
    block_columns: int
    num_warps: int
    num_stages: int
    # A small layer's columns are split, until there are up to this many programs for each SM.
    programs_per_sm: int


# For the products of int8 codes, of FP8 codes and of decoded weights, a tile for each size class.
_Tiles = dict[str, list[tuple[int, ...]]]


def _untuned(scaled: list[tuple[int, ...]], decode: list[tuple[int, ...]]) -> _Tiles:
    return {"int8": scaled, "fp8": scaled, "decode": decode}


DEFAULTS: dict[str, _Tiles] = {
    "sm_80": _untuned(
        [(16, 64, 256, 4, 4, 2), (64, 64, 128, 4, 4, 2), (128, 128, 128, 8, 3, 1)],
        [(16, 64, 256, 4, 4, 3), (64, 256, 128, 8, 3, 1), (64, 256, 128, 8, 3, 1)],
    ),
    # These were tuned on an H100.
    "sm_90": {
        "int8": [(16, 64, 256, 4, 4, 1), (32, 64, 256, 4, 4, 2), (128, 128, 128, 4, 3, 1)],
        "fp8": [(16, 64, 256, 4, 4, 1), (32, 64, 256, 4, 4, 2), (128, 256, 128, 8, 3, 1)],
        "decode": [(16, 64, 256, 2, 3, 2), (64, 128, 256, 8, 3, 1), (128, 128, 128, 8, 3, 1)],
    },
    # With two warps, `decode_matmul` gets `mma.sync`. With more it would get `tcgen05`, for which
    # Triton gives each slab's product its own accumulator, and runs out of tensor memory.
    "sm_100": _untuned(
        [(16, 64, 256, 4, 4, 2), (64, 64, 256, 4, 4, 2), (128, 128, 128, 8, 4, 1)],
        [(16, 64, 256, 2, 4, 4), (64, 64, 128, 2, 3, 4), (64, 64, 128, 2, 3, 4)],
    ),
    "gfx942": _untuned(
        [(16, 64, 256, 4, 3, 2), (64, 64, 128, 4, 3, 2), (128, 128, 64, 4, 3, 2)],
        [(16, 64, 256, 2, 2, 4), (64, 256, 128, 4, 2, 2), (64, 256, 128, 4, 2, 2)],
    ),
}


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str  # the key of `DEFAULTS` that suits it best
    sm_count: int
    shared_memory: int  # bytes that one program may use
    fp8: torch.dtype | None  # the form of e4m3 that its matrix units multiply

    @property
    def has_ptx(self) -> bool:
        return self.architecture.startswith("sm_")


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("interpreter", "sm_90", 2, 227 << 10, torch.float8_e4m3fn)
    found: Any = torch.cuda.get_device_properties(device)
    capability, fp8 = (found.major, found.minor), torch.float8_e4m3fn
    if torch.version.hip:
        own = {(9, 4): torch.float8_e4m3fnuz, (9, 5): fp8}.get(capability)
        return Gpu(found.name, "gfx942", found.multi_processor_count, 64 << 10, own)
    return Gpu(
        found.name,
        {9: "sm_90", 10: "sm_100"}.get(found.major, "sm_80"),
        found.multi_processor_count,
        found.shared_memory_per_block_optin,
        fp8 if capability >= (8, 9) else None,
    )


@cache
def tiles_of(gpu: Gpu) -> dict[str, list[Tile]]:
    tiles = DEFAULTS[gpu.architecture] | json.loads(TUNED.read_bytes()).get(gpu.name, {})
    return {table: [Tile(*tile) for tile in own] for table, own in tiles.items()}


def tile_for(table: str, tokens: int, gpu: Gpu) -> Tile:
    return tiles_of(gpu)[table][size_class(tokens)]


@cache
def fitted(tile: Tile, gpu: Gpu, input_bits: int, weight_bits: int, fewest_columns: int) -> Tile:
    """Shrinks a tile until its stages fit shared memory. The tables are for 4 bits, or W8A8."""
    tile = replace(tile, block_columns=max(tile.block_columns, fewest_columns))
    column_bits = tile.block_tokens * input_bits + tile.block_rows * weight_bits
    # AMD's pipeline keeps one stage in registers.
    buffers = tile.num_stages - (not gpu.has_ptx)
    # Scales and barriers need a little room too.
    if buffers * tile.block_columns * column_bits / 8 <= 0.9 * gpu.shared_memory:
        return tile
    halves = (
        (tile.block_columns > fewest_columns, {"block_columns": tile.block_columns // 2}),
        (tile.block_tokens > (64 if gpu.has_ptx else 32), {"block_tokens": tile.block_tokens // 2}),
        (
            tile.block_rows > 64,
            {"block_rows": tile.block_rows // 2, "num_warps": min(tile.num_warps, 4)},
        ),
        (True, {"block_tokens": max(tile.block_tokens // 2, 16), "num_stages": 2}),
    )
    smaller = replace(tile, **next(change for possible, change in halves if possible))
    return (
        tile if smaller == tile else fitted(smaller, gpu, input_bits, weight_bits, fewest_columns)
    )


def trips_per_split(tile: Tile, count: int, trips: int, gpu: Gpu) -> int:
    """How many trips of its loop each program takes, for `count` such tiles."""
    splits = min(max(tile.programs_per_sm * gpu.sm_count // count, 1), _MOST_SPLITS)
    return -(-trips // splits)
