"""Opens a checkpoint that a user names: Brevitas' or float, in a folder or on Hugging Face."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ..errors import RefusedError
from ..refusals import REFUSALS
from .files import VISIBLE, inside, read_json
from .float_checkpoint import FloatCheckpoint
from .headers import INCOMPLETE
from .reader import Checkpoint
from .schema import METHOD

# A repository may also have its weights in formats for other runtimes, which are not fetched.
_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors", "brevitas/*"]
_OLDER_WEIGHTS = ["pytorch_model*.bin"]


def _is_brevitas(name: str, config: Mapping[str, Any]) -> bool:
    """False for a float checkpoint. Any other quantization method is refused."""
    parts = config, config.get("text_config")
    keys = "quantization_config", "compression_config"
    entries = (part.get(key) for part in parts if isinstance(part, Mapping) for key in keys)
    if not (entry := next(filter(None, entries), None)):
        return False
    method = entry.get("quant_method") if isinstance(entry, Mapping) else None
    if method != METHOD:
        unnamed = "a method that config.json does not name"
        raise REFUSALS["other-method"].error(name, method=method or unnamed)
    return True


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    # `out/w8a8` is a mistyped folder if `out` exists.
    return not Path(Path(name).parts[0]).exists()


def _fetch(name: str, files: list[str], options: Mapping[str, Any]) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=files, **options))
    except OSError as error:
        cause = " ".join(str(error).split())[:300]
        raise RefusedError(
            f"There is no folder {name}, and no such model could be fetched from Hugging Face: "
            + cause
        ) from None


def _download(name: str, **options: Any) -> Path:
    # Another method is refused before its weights are fetched.
    _is_brevitas(name, read_json(_fetch(name, ["config.json"], options) / "config.json"))
    folder = _fetch(name, _FILES, options)
    return folder if any(folder.glob(VISIBLE)) else _fetch(name, _OLDER_WEIGHTS, options)


def open_checkpoint(
    path: str | os.PathLike[str], revision: str | None = None, download_dir: str | None = None
) -> Checkpoint | FloatCheckpoint:
    """As in vLLM, the last two apply only to a name on Hugging Face."""
    name, folder = os.fspath(path), Path(path).absolute()
    if _is_hub_name(name):
        folder = _download(name, revision=revision, cache_dir=download_dir)
    # An export that never finished may have no config.json yet, and `Checkpoint` says so.
    if (folder / INCOMPLETE).exists() or _is_brevitas(
        name, read_json(inside(folder, "config.json"))
    ):
        return Checkpoint(folder)
    return FloatCheckpoint(folder)
