"""The files of a model besides its weights and config.json, which a checkpoint takes over."""

import json
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from huggingface_hub import is_offline_mode, list_repo_files

from ..errors import RefusedError
from .edits import INPUT_AND_POOLING_FILES
from .files import LARGEST_JSON, QUANTIZERS, VISIBLE, inside
from .hub import model_file

MODULES = "modules.json"
# Besides the folders that modules.json names, these say how sentence-transformers and vLLM pool.
_POOLING = MODULES, "config_sentence_transformers.json", "sentence_*_config.json"
# Any other folder may hold other checkpoints, logs or data, and no loader reads it.
_FOLDERS = "additional_chat_templates", "*tokenizer", "*processor", "licen[sc]es"
_WEIGHT_SUFFIXES = (
    "safetensors bin pt pth ckpt distcp pkl pickle npy npz h5 keras msgpack ot pb gguf ggml "
    "llamafile onnx onnx_data tflite task litertlm mlmodel nemo engine tensors"
)
# No loader reads logs, scripts, data or keys, and a checkpoint is what people upload.
_PRIVATE_SUFFIXES = (
    "log out err sh sbatch ipynb yaml yml toml env jsonl csv tsv parquet arrow pem key"
)
_PRIVATE_NAMES = "token", "*_token", "*token.txt", "*secret*", "*credential*", "*api?key*"
_LEFT_BEHIND = (
    *(f"*.{suffix}" for suffix in _PRIVATE_SUFFIXES.split()),
    *_PRIVATE_NAMES,
    *(f"*.{suffix}{rest}" for suffix in _WEIGHT_SUFFIXES.split() for rest in ("", ".*")),
    "config.json",
    # With these, a loader would take the folder for Mistral's format, for an adapter, or for
    # another quantization method.
    "params.json",
    "adapter_config.json",
    "*quant*_config.json",
    QUANTIZERS,
)
_READ_BY_LOADERS = *INPUT_AND_POOLING_FILES, "*_config.json", "chat_template.*", "*.py"
_MAY_NAME_CODE = "tokenizer_config.json", "*processor_config.json"


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _module_folders(model: str, revision: str | None) -> list[PurePosixPath]:
    """Those of sentence-transformers' modules, other than the transformer itself."""
    if (file := model_file(model, MODULES, revision)) is None:
        return []
    try:
        modules = json.loads(file.read_bytes())
        modules = modules["modules"] if isinstance(modules, dict) else modules
        kinds = {PurePosixPath(each.get("path", "")): each["type"].split(".") for each in modules}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise RefusedError(
            f"{file} is no list of modules with a type and a path, so it does not say how the "
            "model pools. Fetch it again."
        ) from None
    for folder, kind in kinds.items():
        if folder.is_absolute() or any(part.startswith(".") for part in folder.parts):
            raise RefusedError(f"{file} names {folder}. Move that module into the model's folder.")
        config = str(folder / "config.json")
        if kind[-1] in ("Pooling", "Dense") and not model_file(model, config, revision):
            raise RefusedError(
                f"{model} has no {config}, which {MODULES} calls for, so vLLM would pool in "
                "another way. Fetch the model again, with its subfolders."
            )
    return [folder for folder, kind in kinds.items() if folder.parts and kind[-1] != "Transformer"]


def _in_folder(folder: Path, modules: Iterable[PurePosixPath]) -> Iterator[str]:
    """Does not walk the subfolders that stay behind, since they may be huge."""
    entries = list(folder.iterdir())
    walked = [x for x in entries if _matches(x.name, _FOLDERS)] + [folder / x for x in modules]
    files = filter(Path.is_file, (*entries, *(file for x in walked for file in x.rglob("*"))))
    return (file.relative_to(folder).as_posix() for file in files)


def _on_the_hub(model: str, revision: str | None, modules: list[PurePosixPath]) -> Iterable[str]:
    """In offline mode, the user vouches that the cache is complete."""
    if is_offline_mode() and (config := model_file(model, "config.json", revision)):
        return _in_folder(config.parent, modules)
    return list_repo_files(model, revision=revision)


def _travels(path: PurePosixPath, modules: Iterable[PurePosixPath], only_pooling: bool) -> bool:
    if any(part.startswith(".") for part in path.parts):
        return False
    if any(map(path.is_relative_to, modules)) or _matches(str(path), _POOLING):
        return True
    if only_pooling or _matches(path.name, _LEFT_BEHIND):
        return False
    return len(path.parts) == 1 or _matches(path.parts[0], _FOLDERS)


def _local_file(folder: Path, name: str, homes: Iterable[Path], *, is_needed: bool) -> Path | None:
    """A link may lead to the weights' `homes`. Any other could publish a private file."""
    is_with_weights = any(map((folder / name).resolve().is_relative_to, homes))
    try:
        return folder / name if is_with_weights else inside(folder, name)
    except RefusedError:
        if is_needed:
            raise
    warnings.warn(f"{folder / name} leads outside its folder, and is not copied.", stacklevel=2)
    return None


def companions(
    model: str | Path, revision: str | None = None, *, only_pooling: bool = False
) -> dict[str, Path]:
    """By their paths in `model`, which is a folder or a name on Hugging Face, and is fetched."""
    model, folder = str(model), Path(model)
    modules = _module_folders(model, revision)
    is_local = folder.is_dir()
    listed = _in_folder(folder, modules) if is_local else _on_the_hub(model, revision, modules)
    homes = {file.resolve().parent for file in folder.glob(VISIBLE) if file.is_symlink()}
    files: dict[str, Path] = {}
    for path in sorted(map(PurePosixPath, listed)):
        if _travels(path, modules, only_pooling):
            name = str(path)
            if is_local:
                is_needed = len(path.parts) > 1 or _matches(name, _READ_BY_LOADERS)
                file = _local_file(folder, name, homes, is_needed=is_needed)
            else:
                file = model_file(model, name, revision)
            # No tokenizer is this large, so it is data, or weights in a format that is not listed.
            if file and (file.stat().st_size <= LARGEST_JSON or len(path.parts) > 1):
                files[name] = file
    # The checkpoint's config.json never names code, but a tokenizer or a processor may.
    configs = (file for name, file in files.items() if _matches(name, _MAY_NAME_CODE))
    needs_code = any(b'"auto_map"' in file.read_bytes() for file in configs)
    return {name: file for name, file in files.items() if needs_code or not name.endswith(".py")}


def copy_companions(files: Mapping[str, Path], folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)
