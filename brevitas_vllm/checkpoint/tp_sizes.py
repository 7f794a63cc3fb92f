"""The TP sizes at which vLLM can split a model. Quantization rules out none of them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from ..errors import RefusedError
from ..models.names import expert_of, in_tower
from .files import TensorHeader
from .limits import HEADS, KV_HEADS, VOCABULARY
from .schema import Layer

_MLP_OUTPUT = re.compile(r".*\.(down_proj|w2|c_proj|fc2|dense_4h_to_h)")
_VOCABULARY_PADDING, _MOST_RANKS = 64, 64


class _AnyCheckpoint(Protocol):
    """A Brevitas checkpoint or a float one."""

    folder: Path
    config: dict[str, Any]
    layers: dict[str, Layer]
    headers: dict[str, TensorHeader]

    def float_names(self) -> list[str]: ...


def _size(config: Mapping[str, Any], keys: str) -> int | None:
    sizes = (value for key, value in config.items() if re.fullmatch(keys, key))
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def _kv_heads(text: Mapping[str, Any]) -> int | None:
    """Some configs state a number that their model does not use."""
    is_old_falcon = text.get("new_decoder_architecture") is False
    unused = is_old_falcon or text.get("multi_query_attention") is False
    return None if unused or text.get("kv_lora_rank") else _size(text, KV_HEADS)


def _mlp_widths(checkpoint: _AnyCheckpoint) -> Iterator[tuple[str, int]]:
    yield from ((name, layer.in_features) for name, layer in checkpoint.layers.items())
    for name in checkpoint.float_names():
        owner, shape = name.removesuffix(".weight"), checkpoint.headers[name].shape
        if len(shape) == 2:
            # gpt2 keeps this one transposed.
            yield owner, shape[not owner.endswith("c_proj")]


def _parts(checkpoint: _AnyCheckpoint, split_experts: bool) -> Iterator[tuple[int, str, bool]]:
    """Each size that vLLM splits, what it counts, and whether vLLM replicates it if it must."""
    config = checkpoint.config
    text = config["text_config"] if isinstance(config.get("text_config"), Mapping) else config
    if heads := _size(text, HEADS):
        yield heads, "attention heads", False
    if kv_heads := _kv_heads(text):
        yield kv_heads, "KV heads", True
    if words := _size(text, VOCABULARY):
        yield words + -words % _VOCABULARY_PADDING, "rows of the padded vocabulary", False
    widths: dict[int, str] = {}
    for name, width in _mlp_widths(checkpoint):
        if width not in widths and _MLP_OUTPUT.fullmatch(name) and not in_tower(name):
            widths |= {width: name} if split_experts or expert_of(name) is None else {}
    yield from ((width, f"inputs of {name}", False) for width, name in widths.items())


def _obstacle(parts: list[tuple[int, str, bool]], tp: int) -> str | None:
    misfits = (f"{n} {what}" for n, what, copied in parts if n % tp and (tp % n or not copied))
    return next(misfits, None)


def tp_sizes(checkpoint: _AnyCheckpoint, *, split_experts: bool = True) -> list[int]:
    parts = list(_parts(checkpoint, split_experts))
    return [tp for tp in range(1, _MOST_RANKS + 1) if not _obstacle(parts, tp)]


def check_tp(checkpoint: _AnyCheckpoint, tp: int, *, split_experts: bool = True) -> None:
    if tp < 1:
        raise RefusedError(f"The TP size is {tp}; it must be 1 or more.")
    if cause := _obstacle(list(_parts(checkpoint, split_experts)), tp):
        sizes = ", ".join(map(str, tp_sizes(checkpoint, split_experts=split_experts)))
        raise RefusedError(
            f"TP {tp} does not fit {checkpoint.folder}: the {cause} are not divisible by {tp}. Use "
            f"one of these sizes: {sizes}."
        )
