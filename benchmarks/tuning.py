"""Finds the fastest tiles for this GPU. Several processes compile them, and then one times them."""

import json
import math
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from itertools import compress, product
from multiprocessing.pool import Pool
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from triton.errors import TritonError

from brevitas_vllm.kernels.gpu.decode import TritonDecode
from brevitas_vllm.kernels.gpu.scaled import TritonScaled
from brevitas_vllm.kernels.gpu.tiles import Tile, gpu_of, tiles_of

from . import machine
from .cases import DEVICE, DTYPE, SHAPES
from .layers import checked_layer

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
    return checked_layer(name, shape, kernel, x).call


@torch.no_grad()
def _works(table: str, at: int, tile: Tile) -> bool:
    """This also puts the binaries into Triton's cache on disk."""
    try:
        for tokens in _CLASSES[at][0]:
            _call(table, at, tile, "o", tokens)
    except (TritonError, RuntimeError, AssertionError) as error:  # mostly: too large
        print(f"Leaving out {tile}: {error}")
        return False
    return True


@torch.no_grad()
def _times(table: str, at: int, current: Tile, pool: Pool) -> dict[Tile, list[float]]:
    """The seconds of each tile that works, on each shape and batch of this size class."""
    every = list(dict.fromkeys(candidates(table, at, current)))
    works = pool.starmap(_works, [(table, at, tile) for tile in every], chunksize=1)
    tiles, times = list(compress(every, works)), defaultdict(list)
    for shape, tokens in product(SHAPES, _CLASSES[at][0]):
        call = _call(table, at, tiles[0], shape, tokens)
        for tile, count in product(tiles, {*_PROGRAMS_PER_SM, current.programs_per_sm}):
            tiles_of(gpu_of(DEVICE))[table][at] = tried = replace(tile, programs_per_sm=count)
            times[tried].append(machine.best_seconds(call))
    return times


def tune(table: str, file: Path, pool: Pool, *, resume: bool) -> None:
    """Adds each size class to the file as soon as it is done, with every tile's seconds."""
    found = json.loads(file.read_bytes()) if file.exists() else []
    found = [each for each in found if resume or each["table"] != table]
    done = [each["size_class"] for each in found if each["table"] == table]
    for at, current in enumerate(list(tiles_of(gpu_of(DEVICE))[table])):
        if at not in done:
            times = _times(table, at, current, pool)
            best, every = fastest(times, current), [(astuple(x), own) for x, own in times.items()]
            found.append({"table": table, "size_class": at, "best": astuple(best), "times": every})
            file.write_text(json.dumps(found) + "\n", encoding="utf-8")
            print(f"{table}, size class {at}: {best}", flush=True)


if __name__ == "__main__":
    table, file, processes, *flags = sys.argv[1:]
    with multiprocessing.get_context("spawn").Pool(int(processes)) as pool:
        tune(table, Path(file), pool, resume="--resume" in flags)
