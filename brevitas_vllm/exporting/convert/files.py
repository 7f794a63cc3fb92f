"""Finds the files of an export, and copies those that need no converting."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from ...checkpoint.companions import companions, copy_companions
from ...checkpoint.edits import has_tokenizer
from ...checkpoint.files import QUANTIZERS, inside, read_json
from ...checkpoint.processors import is_for_mistral_common, load_processor
from ...errors import RefusedError
from ...lockstep.recordings.images import has_processor
from ...models.configs import Config
from ...refusals import REFUSALS
from ..tokenization import check_processor, ensure_same_tokens
from .context import DAMAGED

# A loader would fail on these without naming the file.
_CHECKED = "token*.json", "*_tokens*.json", "tekken.json", "vocab.json", "*_config.json"


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise RefusedError(f"{folder} is not a folder. Name the one that Brevitas exported to.")
    if not inside(folder, QUANTIZERS).is_file():
        if not any(folder.iterdir()):
            raise REFUSALS["empty-export"].error(str(folder))
        raise RefusedError(
            f"{folder} has no {QUANTIZERS}, so it is not what Brevitas' `--export-target vllm` "
            "writes. A checkpoint of brevitas-vllm needs no converting."
        )
    if not any(folder.glob("*.safetensors*")):
        raise REFUSALS["export-without-weights"].error(str(folder))


def checked_companions(folder: Path, config: Config) -> dict[str, Path]:
    files = companions(folder)
    for name, file in files.items():
        if any(fnmatchcase(name, pattern) for pattern in _CHECKED):
            read_json(file, DAMAGED)
    if has_tokenizer(files):
        check_processor(str(folder), config, has_processor=has_processor(folder))
    return files


def add_companions(files: Mapping[str, Path], source: Path, target: Path) -> None:
    """Other tokenizers are not loaded, since that may need code, and a copy behaves the same."""
    copy_companions(files, target)
    if is_for_mistral_common(files.__contains__):
        ensure_same_tokens(target, load_processor(str(source)))
