"""Finds the files of a model's folder, and reads its JSON and its safetensors headers."""

import codecs
import glob
import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from ..errors import RefusedError
from ..utils.validation import first_problem
from .schema import DAMAGED

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# What Brevitas' own export has in place of a quantization_config.
QUANTIZERS = "brevitas_config.json"
# Skips the hidden `._*` file that macOS writes beside each file on a non-Apple file system.
VISIBLE = "[!.]*.safetensors"
LARGEST_JSON = 1 << 27
# The dtypes that our format uses. Any other keeps its safetensors name.
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "U8": "uint8", "I32": "int32"}
_Record = TypeVar("_Record", bound=BaseModel)


def inside(folder: Path, name: str | Path) -> Path:
    """The path of a file in `folder`. Refuses a name or a link that leads out of the folder.

    A snapshot in Hugging Face's cache is the exception: its links may lead anywhere in that cache.
    """
    file, home = folder / name, Path(os.path.realpath(folder))
    cached = home.parent.name == "snapshots" and home.parent.parent.name.startswith("models--")
    if not Path(os.path.realpath(file)).is_relative_to(home.parents[2] if cached else home):
        raise RefusedError(f"{file} leads outside its folder. Put the file itself there.")
    return file


def read_json(path: Path, way_out: str = DAMAGED) -> dict[str, Any]:
    if not path.is_file():
        raise RefusedError(f"There is no file {path}. Is {path.parent} the model's folder?")
    if path.stat().st_size > LARGEST_JSON:
        raise RefusedError(f"{path} is larger than the limit, {LARGEST_JSON >> 20} MiB. {way_out}")
    try:
        # Require plain UTF-8, as transformers and vLLM do. Their errors do not name the file.
        text = path.read_bytes()
        content = json.loads(text.decode("utf-8"))
    except (ValueError, RecursionError) as error:
        if isinstance(error, UnicodeError) or text.startswith(codecs.BOM_UTF8):
            raise RefusedError(f"Save {path} as UTF-8, without a byte-order mark.") from None
        raise RefusedError(f"{path} is not valid JSON: {error}. {way_out}") from None
    if not isinstance(content, dict):
        raise RefusedError(f"{path} holds no JSON object. {way_out}")
    return content


def read_record(path: Path, kind: type[_Record], way_out: str = DAMAGED) -> _Record:
    try:
        return kind.model_validate(read_json(path, way_out))
    except ValidationError as error:
        raise RefusedError(f"{path}: {first_problem(error)}. {way_out}") from None


def write_record(path: Path, record: BaseModel) -> None:
    path.write_text(record.model_dump_json(indent=1) + "\n", encoding="utf-8")


def unconverted(model: str | Path) -> RefusedError:
    return RefusedError(
        f"{model} is Brevitas' own vLLM export. Convert it first, with `brevitas-vllm convert`."
    )


def refuse_brevitas_export(folder: Path) -> None:
    """Refuses Brevitas' own export, whose weights would otherwise load as a float model's."""
    if (folder / QUANTIZERS).exists():
        raise unconverted(folder)


def refuse_pattern(folder: str) -> None:
    """vLLM looks for the weights with `glob`, and does not escape the folder's path."""
    if Path(folder).is_dir() and glob.glob(folder) != [folder]:  # noqa: PTH207
        raise RefusedError(
            f"vLLM cannot find the weights in {folder}, since it takes [, * and ? in a path for a "
            "pattern. Rename the folder, or give a link to it."
        )


def weight_files(folder: Path, way_out: str = DAMAGED, *, any_name: bool = False) -> list[Path]:
    if not (folder / INDEX).exists():
        if any_name and (found := sorted(folder.glob(VISIBLE))):
            return [inside(folder, file.name) for file in found]
        if stray := sorted({file.name for file in folder.glob(VISIBLE)} - {SINGLE_FILE}):
            raise RefusedError(
                f"{folder} has {stray[0]}, but no {INDEX} that lists it. Restore that index, or "
                "move the file away."
            )
        return [inside(folder, SINGLE_FILE)]
    files = read_json(inside(folder, INDEX), way_out).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise RefusedError(f"{folder / INDEX} has no weight_map of file names. {way_out}")
    names = sorted(set(files.values()))
    if odd := [n for n in names if not re.fullmatch(r"[^/\0]+\.safetensors", n)]:
        raise RefusedError(
            f"{folder / INDEX} names {odd[0]}, which is no safetensors file of its own folder. "
            + way_out
        )
    return [inside(folder, name) for name in names]


@dataclass(frozen=True)
class TensorHeader:
    file: Path
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read_headers(files: Iterable[Path], way_out: str = DAMAGED) -> dict[str, TensorHeader]:
    """Reads each tensor's header. Opening a file also makes safetensors check its length."""
    headers: dict[str, TensorHeader] = {}
    for file in files:
        if not file.is_file():
            raise RefusedError(f"{file} is missing. {way_out}")
        try:
            with safe_open(file, "numpy") as opened:
                parts = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise RefusedError(
                f"{file} is cut short, or is no safetensors file ({error}). {way_out}"
            ) from None
        if twice := parts.keys() & headers.keys():
            name = min(twice)
            raise RefusedError(f"{name} is in both {headers[name].file} and {file}. {way_out}")
        for name, part in parts.items():
            dtype = part.get_dtype()
            headers[name] = TensorHeader(file, tuple(part.get_shape()), _DTYPES.get(dtype, dtype))
    return headers


def write_sparse(file: Path, header: bytes, data_size: int) -> None:
    """A safetensors file whose values are all zero, and take no room on the disk."""
    with file.open("wb") as sparse:
        sparse.write(len(header).to_bytes(8, "little") + header)
        sparse.truncate(sparse.tell() + data_size)


def read_metadata(file: Path) -> dict[str, str]:
    with safe_open(file, "numpy") as opened:
        return opened.metadata() or {}
