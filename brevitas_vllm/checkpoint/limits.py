"""Limits for the sizes in config.json, and which of its values are tied to the weights."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import RefusedError
from ..numerics.specs import LARGEST_WIDTH

# The keys have many spellings. Each limit is several times what any published model has.
_BLOCKS = "num_hidden_layers|num_layers|n_layers?|depth"
HEADS = "num_attention_heads|num_heads|n_heads?"
KV_HEADS = "num_key_value_heads|num_kv_heads|n_kv_heads|multi_query_group_num"
_EXPERTS = "num_experts|num_local_experts|n_routed_experts|n_shared_experts"
VOCABULARY = "vocab_size|padded_vocab_size"
_WIDTHS = r"\w*(hidden_size|intermediate_size|_dim|_lora_rank)|n_embd|n_inner|d_model|kv_channels"
_POSITIONS = r"\w*max_position_embeddings|n_positions|seq_length"
_ARITHMETIC = r"hidden_act\w*|activation_function|\w*norm_eps\w*"
_FIXED = {
    _BLOCKS: 1 << 10,
    f"{HEADS}|{KV_HEADS}": 1 << 12,
    _EXPERTS: 1 << 12,
    VOCABULARY: LARGEST_WIDTH,
    _WIDTHS: 1 << 20,
}
# Users may extend the context, so positions and the rotary factor are limited but may change.
_LIMITS = _FIXED | {_POSITIONS: 1 << 25, "factor": 1 << 12}


def _values(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yields each value's dotted path, key and value, also in nested configs such as a tower's."""
    for key, value in config.items():
        if not isinstance(value, Mapping):
            yield f"{path}{key}", str(key), value
        elif key != "quantization_config" and path.count(".") < 8:
            yield from _values(value, f"{path}{key}.")


def check_limits(config: Mapping[str, Any]) -> None:
    """Refuses a size that is out of range. Call this before building anything from the config."""
    for path, key, value in _values(config):
        limit = next((most for keys, most in _LIMITS.items() if re.fullmatch(keys, key)), None)
        for number in value if isinstance(value, list) else [value]:
            if limit and isinstance(number, int | float) and not -1 <= number <= limit:
                raise RefusedError(
                    f"config.json: {path} is {number}, but the limit is 0 to {limit}. Restore the "
                    "file that was saved with these weights."
                )


def fixed_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config values that must not change unless the weights do, by dotted path."""
    keys = re.compile("|".join([*_FIXED, "model_type", "tie_word_embeddings", _ARITHMETIC]))
    return {path: value for path, key, value in _values(config) if keys.fullmatch(key)}
