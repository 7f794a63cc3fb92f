"""Keeps recorded tensors in a file, so that memory does not grow with layers times tokens.

A worker appends each tensor as it is computed. The comparison maps the file into memory, and so
has ordinary tensors that take memory only while it reads them.
"""

import io
import mmap
import os
import pickle
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...utils.temporary_disk import NO_ROOM, no_room

_ALIGNMENT = 64


@dataclass(frozen=True)
class Spilled:
    """Stands for a tensor in a `SpillFile`."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def view_of(self, content: Tensor) -> Tensor:
        """`content` is the tensor's bytes."""
        return content.view(self.dtype).view(self.shape)


class SpillFile:
    """The file has no name, so it is gone once its process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def append(self, tensor: Tensor) -> Spilled:
        try:
            end = self._file.seek(0, os.SEEK_END)
            offset = end + self._file.write(bytes(-end % _ALIGNMENT))
            self._file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            # The refusal reaches the caller through a file on the same disk.
            os.ftruncate(self._file.fileno(), 0)
            raise no_room(f"the recordings do not fit ({error.strerror})") from error
        return Spilled(offset, tensor.dtype, tuple(tensor.shape))

    def read(self, spilled: Spilled) -> Tensor:
        content = torch.empty(spilled.nbytes, dtype=torch.uint8)
        self._file.seek(spilled.offset)
        self._file.readinto(content.numpy().data)
        return spilled.view_of(content)

    def pop(self, size: int) -> tuple[int, bytes]:
        """Remove up to `size` bytes from the end, so that moving the file needs no more disk."""
        offset = self._file.seek(max(0, self._file.seek(0, os.SEEK_END) - size))
        content = self._file.read()
        self._file.truncate(offset)
        return offset, content


def to_bytes(value: Any) -> bytes:
    class SpillPickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            return tuple(vars(part).values()) if type(part) is Spilled else None

    buffer = io.BytesIO()
    SpillPickler(buffer).dump(value)
    return buffer.getvalue()


class MappedFile:
    """The content of a `SpillFile`, in the process that compares it."""

    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            # An empty file cannot be mapped.
            file.truncate(max(1, path.stat().st_size))
            self._map = mmap.mmap(file.fileno(), 0)
        self._content = torch.frombuffer(self._map, dtype=torch.uint8)

    def from_bytes(self, data: bytes) -> Any:
        """What `to_bytes` was given in one of our own workers, with a tensor for each `Spilled`."""

        def tensor(fields: Any) -> Tensor:
            spilled = Spilled(*fields)
            return spilled.view_of(self._content[spilled.offset : spilled.offset + spilled.nbytes])

        class SpillUnpickler(pickle.Unpickler):
            persistent_load = staticmethod(tensor)

        return SpillUnpickler(io.BytesIO(data)).load()

    def release(self) -> None:
        """Give back the memory of all that has been read. The tensors stay valid."""
        self._map.madvise(mmap.MADV_DONTNEED)

    def discard(self) -> None:
        """Frees the disk space now, and not when the garbage collector finds the last tensor."""
        with suppress(OSError):  # Some file systems cannot punch holes.
            self._map.madvise(mmap.MADV_REMOVE)
