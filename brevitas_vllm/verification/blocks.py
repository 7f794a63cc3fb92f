"""`verify --blocks`: a smaller checkpoint with only some blocks, and their numbers in a verdict."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig

from ..checkpoint.companions import companions, copy_companions
from ..checkpoint.files import TensorHeader
from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.method_checkpoint import MethodCheckpoint
from ..checkpoint.quantization_config import MODELOPT_FILE, without_quantization
from ..checkpoint.reader import Checkpoint, TensorFiles
from ..checkpoint.witness import check_witnesses
from ..checkpoint.writer import write_config, write_extras, write_weights
from ..errors import RefusedError
from ..lockstep.findings import Finding
from ..models.building import weightless_model
from ..models.names import in_tower
from ..utils.temporary_disk import check_room

_BLOCK = re.compile(r"(?<=\.)\d+(?=\.)|(?<=of block )\d+")
_NAMES_A_BLOCK = re.compile(r"\b(layers|h)\W[^a-z]*\d")
_COUNTS = "num_hidden_layers", "n_layer", "n_layers", "num_layers"
# These keys of a config name blocks by their numbers.
_BLOCK_LISTS = "mlp_only_layers", "moe_layers", "attn_layer_indices", "full_attn_idxs"
# These say how many blocks come before the first with experts.
_DENSE_COUNTS = "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"
# With these, a block reads the values of others, or its own share of one tensor.
_NOT_APART = "num_kv_shared_layers", "hidden_size_per_layer_input"
_RECURRENT_TYPES = "linear_attention", "mamba", "conv"


def parse_blocks(given: Iterable[int | str] | int | str, count: int) -> list[int]:
    """Each is a number or a range such as 2-5. The result is in the model's order."""
    blocks = set[int]()
    items = [given] if isinstance(given, int | str) else given
    for each in ",".join(map(str, items)).split(","):
        ends = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", each.strip(), re.ASCII)
        first, last = (int(ends[1]), int(ends[2] or ends[1])) if ends else (0, -1)
        if not first <= last < count:
            raise RefusedError(
                f"There is no block {each!r}. The model has blocks 0 to {count - 1}; name some as "
                "in 0,15,30-31."
            )
        blocks.update(range(first, last + 1))
    return sorted(blocks)


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text: Mapping[str, Any] = config.get("text_config") or config
    return text


def _as_loaded(checkpoint: Checkpoint | FloatCheckpoint) -> Any:
    return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False).get_text_config()


def block_count(checkpoint: Checkpoint | FloatCheckpoint) -> int:
    return int(_as_loaded(checkpoint).num_hidden_layers)


def _check_runs_apart(config: Any, blocks: Sequence[int]) -> None:
    if key := next((key for key in _NOT_APART if getattr(config, key, None)), None):
        raise RefusedError(
            f"With {key}, the blocks of this model cannot run apart. Verify them all."
        )
    types = getattr(config, "layers_block_type", None) or getattr(config, "layer_types", None)
    recurrent = [block for block, each in enumerate(types or ()) if each in _RECURRENT_TYPES]
    if recurrent and not {*recurrent} & {*blocks}:
        raise RefusedError(
            f"vLLM needs a recurrent block in this model. Add one, such as {recurrent[0]}."
        )


def _config_with(config: Mapping[str, Any], loaded: Any, blocks: Sequence[int]) -> dict[str, Any]:
    stored, count = _text_config(config), loaded.num_hidden_layers
    # transformers derives some lists from a block's number, which is about to change.
    derived = {k: v for k, v in loaded.to_dict().items() if type(v) is list}
    text = {**derived, **{k: v for k, v in stored.items() if v is not None or k not in derived}}
    for key, value in text.items():
        if key in _COUNTS:
            text[key] = len(blocks)
        elif key in _BLOCK_LISTS and value is not None:
            text[key] = [new for new, old in enumerate(blocks) if old in value]
        elif key in _DENSE_COUNTS:
            text[key] = sum(old < value for old in blocks)
        elif key == "hybrid_override_pattern":
            text[key] = "".join(value[old] for old in blocks)
        elif type(value) is list and len(value) == count and re.search("layer|block", key):
            text[key] = [value[old] for old in blocks]
    return text if stored is config else {**config, "text_config": text}


def _shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    model = weightless_model(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    return {name: tuple(each.shape) for name, each in model.named_parameters()}


def _check_kinds(source: Path, loaded: Any, blocks: Sequence[int], folder: Path) -> None:
    """Some models derive a block's kind from its number, in ways that no config can undo."""
    whole, part = _shapes(source), _shapes(folder)
    expected = {new: whole[old] for old, new in _new_names(whole, blocks).items()}
    # For Llama 4, transformers reads a list of the blocks with experts, and vLLM reads this.
    period = getattr(loaded, "interleave_moe_layer_step", 1) or 1
    if part != expected or any((old - new) % period for new, old in enumerate(blocks)):
        raise RefusedError(
            "In this model, a block's kind follows from its number, so these blocks cannot run "
            f"apart. Choose a range from the first block on, such as 0-{blocks[-1]}."
        )


def _new_names(names: Iterable[str], blocks: Sequence[int]) -> dict[str, str]:
    """Leaves out those of other blocks. A tower has blocks of its own, and keeps them all."""
    found = {}
    for name in names:
        number = None if in_tower(name) else _BLOCK.search(dotted := f".{name}.")
        if not number:
            found[name] = name
        elif int(number[0]) in blocks:
            found[name] = _BLOCK.sub(str(blocks.index(int(number[0]))), dotted, count=1)[1:-1]
    return found


def _tensors(
    headers: Mapping[str, TensorHeader], blocks: Sequence[int]
) -> Iterator[tuple[str, Tensor]]:
    files, names = TensorFiles(headers), (name for name in headers if ".witness." not in name)
    return ((new, files.read(old)) for old, new in _new_names(names, blocks).items())


def _renumbered_settings(value: Any, blocks: Sequence[int]) -> Any:
    """A method's config names layers in lists and in keys. Those of other blocks are left out."""

    def new_names(name: Any) -> Iterable[Any]:
        if not (isinstance(name, str) and _NAMES_A_BLOCK.search(name)):
            return [_renumbered_settings(name, blocks)]
        # ModelOpt leaves out a whole block with a name such as model.layers.10*.
        plain = re.sub(r"(?<=\d)\*$", ".*", name)
        if not re.fullmatch(r"[\w.*]+", plain) or not _BLOCK.search(f"{plain}."):
            raise RefusedError(
                f"The quantization_config names blocks by the pattern {name}, so they cannot run "
                "apart. Verify them all."
            )
        return _new_names([plain], blocks).values()

    if isinstance(value, Mapping):
        return {
            k: _renumbered_settings(x, blocks) for key, x in value.items() for k in new_names(key)
        }
    return [new for each in value for new in new_names(each)] if isinstance(value, list) else value


def _with_method(
    whole: MethodCheckpoint, blocks: Sequence[int], config: Mapping[str, Any], folder: Path
) -> MethodCheckpoint:
    settings = _renumbered_settings(whole.entry.settings, blocks)
    if "quant_method" in settings:
        write_config(without_quantization(config) | {"quantization_config": settings}, folder)
    else:
        (folder / MODELOPT_FILE).write_text(json.dumps(settings), encoding="utf-8")
    return MethodCheckpoint(folder, replace(whole.entry, settings=settings))


def with_blocks(
    checkpoint: Checkpoint | FloatCheckpoint, blocks: Sequence[int], folder: Path
) -> Checkpoint | FloatCheckpoint:
    """Writes these blocks into `folder`, with the embedding, the last norm and the head."""
    if not checkpoint.headers:
        raise RefusedError(
            "Blocks can be chosen only from safetensors files. Save the model again."
        )
    loaded = _as_loaded(checkpoint)
    _check_runs_apart(loaded, blocks)
    config = _config_with(checkpoint.config, loaded, blocks)
    kept = _new_names(checkpoint.headers, blocks)
    write_config(without_quantization(config), folder)
    _check_kinds(checkpoint.folder, loaded, blocks, folder)
    # Packed codes take a byte for each of a tensor's values, and nothing else takes less.
    check_room(sum(checkpoint.headers[name].size for name in kept), "these blocks need at least")
    digests = write_weights(_tensors(checkpoint.headers, blocks), folder)
    copy_companions(companions(checkpoint.folder), folder)
    if isinstance(checkpoint, MethodCheckpoint):
        return _with_method(checkpoint, blocks, config, folder)
    if isinstance(checkpoint, FloatCheckpoint):
        return FloatCheckpoint(folder)
    # The witnesses may be those of other blocks, so they are checked here and not copied.
    check_witnesses(checkpoint)
    manifest = {**checkpoint.manifest.to_json(), "origin": "converted"}
    for key in {"layers", "attention"} & manifest.keys():
        names = _new_names(manifest[key], blocks)
        manifest[key] = {new: manifest[key][old] for old, new in names.items()}
    write_config(config | {"quantization_config": manifest}, folder)
    write_extras(dict(_tensors(checkpoint.extra_headers, blocks)), folder, digests)
    Checkpoint(folder, being_written=True).write_records()
    return Checkpoint(folder)


def with_users_numbers(text: str, blocks: Sequence[int]) -> str:
    """`text` names one site of the smaller checkpoint."""
    if not blocks or in_tower(text):
        return text
    return _BLOCK.sub(lambda number: str(blocks[int(number[0])]), f".{text}.", count=1)[1:-1]


def renumbered(finding: Finding, blocks: Sequence[int]) -> Finding:
    return replace(finding, site=with_users_numbers(finding.site, blocks))
