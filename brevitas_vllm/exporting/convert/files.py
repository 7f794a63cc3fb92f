"""Finds the files of an export, and copies those that need no converting."""

import shutil
from pathlib import Path

from ...checkpoint.files import QUANTIZERS, inside, read_json
from ...errors import RefusedError
from ...refusals import REFUSALS
from .context import DAMAGED

# The files of the tokenizer, the processor and the generation config. None of them is code.
_COPIED = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "generation_config.json",
)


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


def copy_companions(folder: Path, target: Path) -> list[str]:
    """Copies the tokenizer, processor and generation files, and returns their names."""
    names = sorted(file.relative_to(folder) for glob in _COPIED for file in folder.glob(glob))
    names = [name for name in names if not name.name.startswith(".")]
    for name in names:
        file = inside(folder, name)
        if file.suffix == ".json":
            read_json(file, DAMAGED)
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target / name)
    return list(map(str, names))
