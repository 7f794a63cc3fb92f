"""Tests, tunes and records the Triton kernels on this GPU: `python -m benchmarks.gpu`.

It runs from a checkout, and needs only torch, Triton, Brevitas, pytest and pytest-benchmark.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import torch
from triton.errors import TritonError

from brevitas_vllm.kernels.base import SIZE_CLASSES
from brevitas_vllm.kernels.gpu.decode import TritonDecode
from brevitas_vllm.kernels.gpu.scaled import TritonScaled
from brevitas_vllm.kernels.gpu.tiles import TUNED, gpu_of, tiles_of
from brevitas_vllm.kernels.gpu.tiles import Tile as NamedTile

from . import machine
from .cases import DEVICE, DTYPE, SHAPES
from .test_linear import checked_call

Tile = tuple[int, ...]
# The scheme and shapes on which each program is tuned.
_SUBJECTS = {"scaled_matmul": ("w8a8", TritonScaled), "decode_matmul": ("w4a16", TritonDecode)}
_SHAPE = "qkv"
# The values of each of a tile's fields.
_CHOICES = (
    (16, 32, 64, 128, 256),
    (32, 64, 128, 256),
    (32, 64, 128, 256, 512),
    (2, 4, 8),
    (2, 3, 4, 5),
)


def neighbours(tile: Tile) -> Iterator[Tile]:
    for field, choices in enumerate(_CHOICES):
        at = choices.index(tile[field])
        for other in choices[max(at - 1, 0) : at + 2]:
            yield *tile[:field], other, *tile[field + 1 :]


def descend(start: Tile, cost) -> Tile:
    """Move to the cheapest neighbour until none is clearly cheaper."""
    costs, best = {}, start
    while True:
        costs |= {tile: cost(tile) for tile in dict.fromkeys(neighbours(best)) if tile not in costs}
        if costs[cheapest := min(costs, key=costs.get)] >= 0.98 * costs[best]:
            return best
        best = cheapest


def _tune(program: str, at: int) -> Tile:
    name, kernel = _SUBJECTS[program]
    x = torch.randn(SIZE_CLASSES[at], SHAPES[_SHAPE][1], device=DEVICE).to(DTYPE)
    tiles = tiles_of(gpu_of(x.device))[program]

    def cost(tile: Tile) -> float:
        tiles[at] = NamedTile(*tile)
        try:
            return machine.best_seconds(checked_call(name, _SHAPE, kernel, x)[0], 5)
        except (TritonError, RuntimeError, AssertionError) as error:  # mostly: too large
            print(f"Leaving out {tile}: {error}")
            return float("inf")

    tiles[at] = NamedTile(*descend(astuple(tiles[at]), cost))
    print(program, f"up to {len(x)} tokens:", tiles[at])
    return astuple(tiles[at])


def _pytest(*arguments: str) -> None:
    command = [sys.executable, "-m", "pytest", *arguments]
    if status := subprocess.run(command, cwd=Path(__file__).parents[1]).returncode:
        sys.exit(status)


@torch.no_grad()
def main() -> None:
    if DEVICE.type != "cuda":
        sys.exit("torch finds no GPU.")
    tests = "tests/kernels/gpu", "--confcutdir=tests/kernels/gpu", "--full"
    _pytest(*tests)
    tiles = {p: [_tune(p, at) for at in range(len(SIZE_CLASSES))] for p in _SUBJECTS}
    before = TUNED.read_bytes()
    tuned = json.loads(before) | {gpu_of(DEVICE).name: tiles}
    TUNED.write_text(json.dumps(tuned, sort_keys=True) + "\n", encoding="utf-8")
    try:
        # The tiles were tuned on one format, but they serve all.
        _pytest(*tests, "--ignore=tests/kernels/gpu/test_compilation.py")
    except SystemExit:
        TUNED.write_bytes(before)
        raise
    _pytest("benchmarks", "--save", *sys.argv[1:])


if __name__ == "__main__":
    main()
