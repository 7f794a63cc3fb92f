"""The digest of each tensor as it was written, which shows damage that keeps its shape.

The hash is XXH3, which runs at the speed of memory. It detects accidents, and not forgery.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import xxhash
from pydantic import BaseModel

from ..errors import RefusedError
from .files import read_record

if TYPE_CHECKING:
    from torch import Tensor

DIGESTS = "brevitas/digests.json"
# In the metadata of the extras, this tells a checkpoint that has lost its digests from one that
# never had any.
HAS_DIGESTS = "brevitas_vllm_digests"


def tensor_digest(tensor: "Tensor") -> str:
    # `inspect` imports this module, and must not wait for torch.
    import torch

    flat = tensor.detach().cpu().contiguous().view(-1)
    return xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy().data if len(flat) else b"")


def file_digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_128).hexdigest()


def json_digest(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


class Digests(BaseModel, frozen=True, extra="forbid"):
    format_version: Literal[1] = 1
    algorithm: Literal["xxh3_128"] = "xxh3_128"
    tensors: Mapping[str, str]

    def check(self, name: str, tensor: "Tensor") -> None:
        if tensor_digest(tensor) != self.tensors.get(name):
            raise RefusedError(
                f"{name} does not have the bytes that it was written with, as {DIGESTS} shows. "
                "The checkpoint is damaged or was changed; copy or export it again."
            )


def read_digests(file: Path | None) -> Digests | None:
    """None for a checkpoint from a release that stored none."""
    return read_record(file, Digests) if file and file.exists() else None
