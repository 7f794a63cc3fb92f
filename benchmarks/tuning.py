"""Finds the fastest tiles for this GPU. Several processes compile them, and then one times them."""

import math
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from itertools import product
from statistics import geometric_mean
from typing import Any

import torch
from triton.errors import TritonError

from brevitas_vllm.kernels.gpu.decode import TritonDecode
from brevitas_vllm.kernels.gpu.scaled import TritonScaled
from brevitas_vllm.kernels.gpu.tiles import Tile, gpu_of, tiles_of

from . import machine
from .cases import DEVICE, DTYPE, SHAPES
from .test_linear import checked_call

# The scheme on which each table of tiles is tuned.
_SUBJECTS = {
    "int8": ("w8a8", TritonScaled),
    "fp8": ("fp8", TritonScaled),
    "decode": ("w4a16", TritonDecode),
}
# For each size class: the batches that it is timed on, and the choices for a tile's tokens, its
# rows with its warps, its columns and its stages.
_CLASSES = (
    ((16,), ((16,), ((32, 2), (64, 2), (64, 4), (128, 4)), (128, 256, 512), (3, 4, 5))),
    ((64,), ((32, 64), ((64, 2), (64, 4), (128, 4), (128, 8)), (128, 256), (3, 4))),
    ((256, 2048), ((128,), ((64, 4), (128, 4), (128, 8), (256, 8)), (128,), (3, 4))),
)
_PROGRAMS_PER_SM = 1, 2, 3
# Another tile replaces the one in use only if it is this much faster, which is more than noise.
_CLEARLY_FASTER = 0.98


def candidates(table: str, at: int, current: Tile) -> Iterator[Tile]:
    yield current
    for tokens, (rows, warps), columns, stages in product(*_CLASSES[at][1]):
        # With fewer warps, Hopper sums FP8 in another way, and a batch could change the result.
        if table != "fp8" or warps >= 4:
            yield Tile(tokens, rows, columns, warps, stages, current.programs_per_sm)


def fastest(times: Mapping[Tile, Sequence[float]], current: Tile) -> Tile:
    """By the geometric mean of each tile's times, so that small layers count as much as large."""

    def mean(tile: Tile) -> float:
        return geometric_mean(times[tile]) if tile in times else math.inf

    best = min(times, key=mean)
    return best if mean(best) < _CLEARLY_FASTER * mean(current) else current


def _call(table: str, at: int, tile: Tile, shape: str, tokens: int) -> Any:
    """Checks the kernel's output with this tile, which stays in use."""
    name, kernel = _SUBJECTS[table]
    tiles_of(gpu_of(DEVICE))[table][at] = tile
    x = torch.randn(tokens, SHAPES[shape][1], device=DEVICE).to(DTYPE)
    return checked_call(name, shape, kernel, x)[0]


@torch.no_grad()
def _works(table: str, at: int, tile: Tile) -> bool:
    """This also puts the binary into Triton's cache on disk."""
    try:
        _call(table, at, tile, "o", _CLASSES[at][0][0])
    except (TritonError, RuntimeError, AssertionError) as error:  # mostly: too large
        print(f"Leaving out {tile}: {error}")
        return False
    return True


@torch.no_grad()
def tune(processes: int) -> tuple[dict[str, list[tuple[int, ...]]], list[Any]]:
    """The best tiles by table and size class, and every tile's seconds."""
    in_use = tiles_of(gpu_of(DEVICE))
    before = {(table, at): tile for table in _SUBJECTS for at, tile in enumerate(in_use[table])}
    jobs = [(*key, t) for key, own in before.items() for t in dict.fromkeys(candidates(*key, own))]
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        works = pool.starmap(_works, jobs, chunksize=2)
    times: dict[tuple[str, int], dict[Tile, list[float]]] = {key: {} for key in before}
    for (table, at), shape in product(before, SHAPES):
        tiles = [
            job[2] for job, ok in zip(jobs, works, strict=True) if ok and job[:2] == (table, at)
        ]
        for tokens in _CLASSES[at][0]:
            call = _call(table, at, tiles[0], shape, tokens)
            for tile, count in product(
                tiles, {*_PROGRAMS_PER_SM, before[table, at].programs_per_sm}
            ):
                in_use[table][at] = tried = replace(tile, programs_per_sm=count)
                times[table, at].setdefault(tried, []).append(machine.best_seconds(call))
    best: dict[str, list[tuple[int, ...]]] = {}
    for (table, at), own in times.items():
        best.setdefault(table, []).append(astuple(fastest(own, before[table, at])))
    print(*(f"{table}: {tiles}" for table, tiles in best.items()), sep="\n")
    return best, [(*key, astuple(t), own[t]) for key, own in times.items() for t in own]
