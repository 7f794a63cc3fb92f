"""Opens a checkpoint's headers by its name on Hugging Face, without downloading any tensor.

A temporary folder gets its JSON files, and for each safetensors file a sparse one with the same
header and size. That folder then goes through the same checks as any other.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import get_hf_file_metadata, hf_hub_url, parse_safetensors_file_metadata
from huggingface_hub.errors import SafetensorsParsingError

from ..errors import RefusedError
from .files import INDEX, QUANTIZERS, weight_files, write_sparse
from .headers import INCOMPLETE, CheckpointHeaders
from .hub import fetch, is_hub_name
from .quantization_config import MODELOPT_FILE, quantization_entry
from .schema import DAMAGED, EXTRAS, METHOD

if TYPE_CHECKING:
    from .method_checkpoint import MethodCheckpoint

_SMALL_FILES = ["config.json", INDEX, "brevitas/*.json", INCOMPLETE, QUANTIZERS, MODELOPT_FILE]


def _header_and_size(model: str, snapshot: Path, name: str) -> tuple[bytes, int]:
    # A file that is in the cache needs no network.
    if (cached := snapshot / name).exists():
        size = cached.stat().st_size
        with cached.open("rb") as file:
            return file.read(min(size, int.from_bytes(file.read(8), "little"))), size
    # A snapshot's folder is named after its commit.
    try:
        size = get_hf_file_metadata(hf_hub_url(model, name, revision=snapshot.name)).size or 0
        parsed = parse_safetensors_file_metadata(model, name, revision=snapshot.name)
    except SafetensorsParsingError as error:
        raise RefusedError(f"{model}/{name} is no safetensors file ({error}). {DAMAGED}") from None
    except Exception as error:  # the hub's own, or that of the HTTP library which it has chosen
        cause = " ".join(str(error).split())[:300]
        raise RefusedError(f"Cannot read {model}/{name} on Hugging Face: {cause}") from None
    header = {"__metadata__": parsed.metadata} if parsed.metadata else {}
    tensors = {
        key: {"dtype": each.dtype, "shape": each.shape, "data_offsets": each.data_offsets}
        for key, each in parsed.tensors.items()
    }
    text = json.dumps({**header, **tensors}, separators=(",", ":"), ensure_ascii=False).encode()
    # safetensors pads its header to a multiple of 8 bytes, and other writers to other lengths.
    room = size - 8 - max((each.data_offsets[1] for each in parsed.tensors.values()), default=0)
    return text.ljust(min(room, len(text) + (1 << 20))), size


def _copy_headers(model: str, revision: str | None, folder: Path) -> None:
    snapshot = fetch(model, _SMALL_FILES, {"revision": revision})
    (folder / EXTRAS).parent.mkdir()
    for file in (file for pattern in _SMALL_FILES for file in snapshot.glob(pattern)):
        shutil.copyfile(file, folder / file.relative_to(snapshot))
    # A float model is refused by its config alone.
    if (entry := quantization_entry(model, folder)) is None:
        return
    extras = [EXTRAS] * (entry.method == METHOD)
    for name in (*(file.name for file in weight_files(folder)), *extras):
        header, size = _header_and_size(model, snapshot, name)
        write_sparse(folder / name, header, size - 8 - len(header))


def _open(name: str, folder: Path) -> "CheckpointHeaders | MethodCheckpoint":
    entry = None if (folder / INCOMPLETE).exists() else quantization_entry(name, folder)
    if entry is None or entry.method == METHOD:
        return CheckpointHeaders(folder)
    # Only another method needs torch for this.
    from .method_checkpoint import MethodCheckpoint

    return MethodCheckpoint(folder, entry)


@contextmanager
def opened_headers(
    name: str, revision: str | None = None
) -> Iterator["CheckpointHeaders | MethodCheckpoint"]:
    """`name` may also be a folder. Its files can be measured until the block ends, but not read."""
    if not is_hub_name(name):
        yield _open(name, Path(name))
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            _copy_headers(name, revision, Path(folder))
            checkpoint = _open(name, Path(folder))
        except RefusedError as error:
            raise RefusedError(str(error).replace(folder, name)) from None
        yield checkpoint
