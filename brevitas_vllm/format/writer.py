"""Writes weights a shard at a time, into a folder that appears only when it is complete."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ..errors import RefusedError
from .reader import INDEX, SINGLE_FILE

SHARD_BYTES = 2 << 30


def check_target(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RefusedError(
            f"{folder} exists and is not an empty folder. Remove it, or name another."
        )


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A place to write, which becomes `folder` if nothing goes wrong, and vanishes otherwise."""
    check_target(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
    try:
        # A folder of its own, because mkdtemp's is closed to other users.
        (scratch / "checkpoint").mkdir()
        yield scratch / "checkpoint"
        (scratch / "checkpoint").replace(folder)
    finally:
        shutil.rmtree(scratch)


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    # Copies, because safetensors rejects tensors that share memory.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, file, metadata={"format": "pt"})
    # safetensors leaves its files readable by their owner only; a server may be another user.
    file.chmod(file.parent.stat().st_mode & 0o666)


def _shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def write_weights(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int = SHARD_BYTES
) -> None:
    contents: list[list[str]] = []
    total = 0
    for shard in _shards(tensors, shard_bytes):
        save_tensors(shard, folder / f"{len(contents)}.partial")
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "0.partial").rename(folder / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / f"{number}.partial").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
