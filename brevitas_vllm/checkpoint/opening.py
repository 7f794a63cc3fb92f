"""Opens a checkpoint that a user names: of any method or float, here or on Hugging Face."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from .edits import INPUT_AND_POOLING_FILES, differences
from .files import VISIBLE, inside, read_json
from .float_checkpoint import OLDER_WEIGHTS, FloatCheckpoint
from .headers import INCOMPLETE
from .hub import fetch, is_hub_name
from .method_checkpoint import MethodCheckpoint
from .quantization_config import quantization_entry
from .reader import Checkpoint
from .schema import METHOD

# A repository may also have its weights in formats for other runtimes, which are not fetched.
_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors", "brevitas/*"]
_FILES += INPUT_AND_POOLING_FILES
# A tokenizer may have code, which vLLM runs only with `trust_remote_code`.
_FILES += ["*.py", "*tokenizer/*", "*processor/*"]


def _download(name: str, **options: Any) -> Path:
    # A method without a reference is refused before its weights are fetched.
    entry = quantization_entry(name, fetch(name, ["config.json"], options))
    folder = fetch(name, _FILES, options)
    # Older tools for GPTQ put the scheme into the file's name.
    others = "*.safetensors" if entry else OLDER_WEIGHTS
    return folder if any(folder.glob(VISIBLE)) else fetch(name, [others], options)


def _config_folder(name: str, options: Mapping[str, Any]) -> Path:
    return fetch(name, ["config.json"], options) if is_hub_name(name) else Path(name).absolute()


def open_checkpoint(
    path: str | os.PathLike[str],
    revision: str | None = None,
    download_dir: str | None = None,
    hf_config_path: str | None = None,
) -> Checkpoint | FloatCheckpoint:
    """The last three are vLLM's engine arguments. A damaged tensor is refused here."""
    name, options = os.fspath(path), {"revision": revision, "cache_dir": download_dir}
    folder = _download(name, **options) if is_hub_name(name) else Path(path).absolute()
    config_folder = _config_folder(hf_config_path, options) if hf_config_path else folder
    # An export that never finished may have no config.json yet, and `Checkpoint` says so.
    is_incomplete = (folder / INCOMPLETE).exists()
    entry = None if is_incomplete else quantization_entry(name, folder)
    if is_incomplete or (entry and entry.method == METHOD):
        checkpoint = Checkpoint(folder, config_folder)
        checkpoint.check_digests()
        return checkpoint
    floats = MethodCheckpoint(folder, entry) if entry else FloatCheckpoint(folder)
    if edits := list(differences(floats.config, read_json(inside(config_folder, "config.json")))):
        raise RefusedError(
            f"hf_config_path changes {', '.join(edits)}, and the reference of this checkpoint "
            "is built from its own config.json. Put the change into a copy of the checkpoint."
        )
    return floats
