"""Writes a checkpoint's files, the weights a shard at a time."""

import json
import math
import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from .digests import DIGESTS, HAS_DIGESTS, Digests, tensor_digest
from .files import INDEX, SINGLE_FILE, VISIBLE, read_headers, read_json, write_record, write_sparse
from .schema import EXTRAS

# A shard stays in memory until it is written.
SHARD_BYTES = 1 << 29
# Tensors of these sizes are moved off the heap. glibc already maps larger ones separately, and
# smaller ones would need too many mappings.
_ON_THE_HEAP = range(1 << 16, 1 << 25)
_SAFETENSORS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def write_config(config: Mapping[str, Any], folder: Path) -> None:
    text = json.dumps(config, indent=2, sort_keys=True)
    (folder / "config.json").write_text(text + "\n", encoding="utf-8")


def save_tensors(tensors: dict[str, Tensor], file: Path, **metadata: str) -> dict[str, str]:
    """Returns each tensor's digest. That is taken in memory, so it shows a bad write too."""
    file.parent.mkdir(exist_ok=True)
    seen, apart = set(), {}
    for name, tensor in tensors.items():
        # safetensors rejects tensors that share memory.
        memory = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.to("cpu", copy=memory in seen).contiguous()
        seen.add(memory)
    # safetensors writes several keys in a random order, so a default would make exports differ.
    save_file(apart, file, metadata=metadata or {"format": "pt"})
    # safetensors leaves its files readable by their owner only; a server may be another user.
    file.chmod(file.parent.stat().st_mode & 0o666)
    return {name: tensor_digest(tensor) for name, tensor in apart.items()}


def _off_the_heap(tensor: Tensor) -> Tensor:
    """Copies a tensor that waits to be written into a memory mapping of its own.

    On the heap it would lie between freed temporaries, and keep their memory from being released.
    """
    if tensor.nbytes not in _ON_THE_HEAP:
        return tensor
    pages = torch.frombuffer(mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE), dtype=tensor.dtype)
    return pages.view(tensor.shape).copy_(tensor)


def _shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = _off_the_heap(tensor)
        size += tensor.nbytes
    yield shard


def write_weights(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int = SHARD_BYTES
) -> dict[str, str]:
    """Returns each tensor's digest."""
    contents: list[list[str]] = []
    digests: dict[str, str] = {}
    total = 0
    for shard in _shards(tensors, shard_bytes):
        digests |= save_tensors(shard, folder / f"{len(contents)}.partial")
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "0.partial").rename(folder / SINGLE_FILE)
        return digests
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / f"{number}.partial").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
    return digests


def add_zeros(shapes: Mapping[str, Sequence[int]], dtype: torch.dtype, folder: Path) -> None:
    """Adds tensors of zeros to the folder's weights, in a sparse file that takes no room."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _SAFETENSORS[dtype], "shape": shape, "data_offsets": [start, end]}
    if not header:
        return
    text = json.dumps(header).encode()
    write_sparse(folder / "zeros.safetensors", text + b" " * (-len(text) % 8), end)
    if (single := folder / SINGLE_FILE).exists():  # A loader would then not read the index.
        single.rename(folder / "weights.safetensors")
    files = {name: x.file.name for name, x in read_headers(folder.glob(VISIBLE)).items()}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}), encoding="utf-8")


def write_extras(
    extras: dict[str, Tensor], folder: Path, weight_digests: Mapping[str, str]
) -> None:
    """These are a checkpoint's last tensors, so the digests of all are written with them."""
    own = save_tensors(extras, folder / EXTRAS, **{HAS_DIGESTS: DIGESTS})
    write_record(folder / DIGESTS, Digests(tensors={**weight_digests, **own}))


def add_generation_keys(config: Any, keys: Sequence[str], folder: Path) -> None:
    """Repeat these values of a transformers config in the folder's generation_config.json."""
    if keys:
        file, text = folder / "generation_config.json", config.get_text_config()
        values = (read_json(file) if file.exists() else {}) | {k: getattr(text, k) for k in keys}
        # transformers would otherwise take the file for a copy of config.json, and may redo it.
        values.pop("_from_model_config", None)
        file.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
