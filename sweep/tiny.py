"""Shrinks any config class's defaults. The rules go by the names of keys, never by model type."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

# A layer of this width has two groups of W4A16, so that a misplaced scale shows.
HIDDEN, HEADS, HEAD_DIM, VOCABULARY = 256, 4, 64, 512
_MLP, _EXPERT_MLP, _POSITIONS, _WINDOW = 384, 128, 2048, 16
_MAMBA_HEADS = 2 * HIDDEN // HEAD_DIM
_TOWER = 32
_BLOCK_COUNTS = range(2, 9)

_BLOCKS = "num_hidden_layers|n_layer|num_layers"
_EXPERTS = "(moe_)?num_(local_)?experts|n_routed_experts"
_EXPERT_WIDTHS = "moe_intermediate_size|expert_ffn_hidden_size"
_GROUPS = "n_group|num_expert_group"
_TOKENS = r".*_token_(id|index)"
# These lists say for each block what kind it is.
_KINDS = "(mlp_)?layer_types|layers_block_type|indexer_types|no_rope_layers|.*_sparsity_pattern"
# The defaults of some hybrids have only one kind of block. These keys show that there are two.
_HYBRIDS = {
    "conv_L_cache": ["conv", "full_attention"],
    "mamba_n_heads": ["linear_attention", "full_attention"],
}

Defaults = Mapping[str, Any]
# It is a value, or a function of the key's default and all the defaults.
Rule = int | float | Callable[[Any, Defaults], Any]


def _first(defaults: Defaults, keys: str) -> Any:
    return next((v for k, v in defaults.items() if re.fullmatch(keys, k) and v is not None), None)


def _at_most(limit: int) -> Rule:
    """None and 0 turn a feature off, and stay."""
    return lambda value, _: value and min(value, limit)


def _is_grouped(defaults: Defaults) -> bool:
    return bool((_first(defaults, _GROUPS) or 1) > 1)


def _mlp_width(_: Any, defaults: Defaults) -> int:
    is_for_experts = _first(defaults, _EXPERTS) and not _first(defaults, _EXPERT_WIDTHS)
    return _EXPERT_MLP if is_for_experts else _MLP


def _kv_heads(value: int | None, defaults: Defaults) -> int:
    """Heads are shared in pairs, except in MLA and where the default shares none."""
    shares = value and value < _first(defaults, "num_attention_heads")
    return HEADS // 2 if shares and not defaults.get("kv_lora_rank") else HEADS


def _token(value: Any, defaults: Defaults) -> Any:
    """Tokens beyond the vocabulary move to its end, and remain distinct."""
    if isinstance(value, list):
        return [_token(each, defaults) for each in value]
    given = (v for k, v in defaults.items() if re.fullmatch(_TOKENS, k) and v is not None)
    ids = {each for v in given for each in (v if isinstance(v, list) else [v])}
    beyond = sorted(each for each in ids if each >= VOCABULARY)
    return VOCABULARY - len(beyond) + beyond.index(value) if value in beyond else value


def _rope(value: Any, defaults: Defaults) -> Any:
    if not isinstance(value, dict):
        return value
    rope = {key: _rope(each, defaults) for key, each in value.items()}
    if share := rope.get("partial_rotary_factor"):
        # The rotated part of a head must have an even size.
        rope["partial_rotary_factor"] = round(share * 8) / 8
    if "original_max_position_embeddings" in rope:
        rope["original_max_position_embeddings"] = int(_POSITIONS / rope["factor"])
    if "max_position_embeddings" in rope:
        rope["max_position_embeddings"] = _POSITIONS
    if "rope_type" in rope and "mrope_section" in defaults["ignore_keys_at_rope_validation"]:
        pairs = int(HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [(pairs + 2 - axis) // 3 for axis in range(3)]
    return rope


# The first pattern that matches the whole key applies.
_TEXT: dict[str, Rule] = {
    "hidden_size|n_embd|word_embed_proj_dim|ple_embed_dim": HIDDEN,
    "vocab_size(_per_layer_input)?": VOCABULARY,
    _TOKENS: _token,
    "(original_)?max_position_embeddings|n_positions|model_max_length": _POSITIONS,
    # Attention
    "(swa_)?num_attention_heads|n_head": HEADS,
    "(swa_)?num_key_value_heads|num_kv_heads": _kv_heads,
    "(swa_)?head_dim|query_pre_attn_scalar": HEAD_DIM,
    "rotary_dim": HEAD_DIM // 2,
    "rope_parameters": _rope,
    "sliding_window(_size)?|attention_chunk_size|local_attention|rel_extent": _at_most(_WINDOW),
    # MLA. vLLM's back ends need kv_lora_rank and qk_rope_head_dim to add up to 320, 512 or 576.
    "kv_lora_rank": 256,
    "qk_(rope|nope)_head_dim": HEAD_DIM,
    "qk_head_dim": 2 * HEAD_DIM,
    "v_head_dim": lambda _, defaults: HEAD_DIM // (1 if "kv_lora_rank" in defaults else 2),
    "[qo]_lora_rank|hc_lowrank|router_hidden_size|hidden_size_per_layer_input": _at_most(128),
    "o_groups": 2,
    # Sparse attention must leave out some tokens of a short prompt.
    "index(er)?_n_heads": HEADS,
    "index(er)?_head_dim": 128,
    "index_topk|indexer_budget": _WINDOW,
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 4,
    # MLPs and experts
    "intermediate_size": _mlp_width,
    "intermediate_size_mlp|ffn_dim|n_inner": _MLP,
    # vLLM takes the usual ratio for granted.
    "ffn_hidden_size": lambda value, others: (
        4 * HIDDEN if value == 4 * others["hidden_size"] else _MLP
    ),
    f"{_EXPERT_WIDTHS}|.*shared.*_intermediate_size": _at_most(_EXPERT_MLP),
    _EXPERTS: lambda value, defaults: value and (8 if _is_grouped(defaults) else 4),
    "zero_expert_num": 2,
    # Some routers can choose only one expert.
    "num_experts_per_tok(en)?": lambda value, _: 1 if value == 1 else 2,
    "moe_k|moe_topk": 2,
    _GROUPS: _at_most(4),
    "topk_group": _at_most(2),
    "first_k_dense_replace|num_dense_layers|n_(in|out)put_layers": _at_most(1),
    "mlp_only_layers": lambda value, _: value and value[:1],
    "moe_layer_end_index": -1,
    # Mamba and linear attention
    "num_heads|mamba_n(um)?_heads|n_mamba_heads": _MAMBA_HEADS,
    "mamba_d_head|mamba_head_dim": HEAD_DIM,
    "mamba_d_ssm": 2 * HIDDEN,
    "mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size|time_step_rank": 16,
    "n_groups|mamba_n_?groups": _at_most(2),
    "linear_num_key_heads": HEADS // 2,
    "linear_num_(value_)?heads": HEADS,
    "linear_(key_|value_)?head_dim": HEAD_DIM,
    # Only speculative decoding runs the layers that predict further tokens.
    "num_nextn_predict_layers|num_mtp_layers": lambda value, _: value and 0,
    "num_kv_shared_layers": _at_most(1),
}
# Some blocks have sizes of their own, which stay different from those of the others.
_PER_BLOCK: dict[str, Rule] = {"head_dim": 2 * HEAD_DIM} | {
    keys: rule for keys, rule in _TEXT.items() if not re.fullmatch(keys, "head_dim")
}
# No request has an image or a sound, so a tower only has to fit the text model.
_TOWERS: dict[str, Rule] = {
    "out_hidden_size|adapter_out_dim": HIDDEN,
    ".*(hidden|intermediate|input)_size|adapter_in_dim|.*_(in|out)put_dim": _TOWER,
    ".*num_hidden_layers|depth": 1,
    ".*num_(attention_)?heads": 2,
    "mlp_layer_types": lambda *_: ["dense"],
    "max_source_positions|num_position_embeddings": 16,
}


def _defaults(config: Any) -> dict[str, Any]:
    stored = {each.name: config.attribute_map.get(each.name, each.name) for each in fields(config)}
    values = {key: vars(config)[name] for key, name in stored.items() if name in vars(config)}
    return values | {"ignore_keys_at_rope_validation": config.ignore_keys_at_rope_validation or ()}


def _shrunk(defaults: Defaults, rules: Mapping[str, Rule]) -> dict[str, Any]:
    """Only the keys that have a rule. The config class derives the others from these."""
    settings = {}
    for key, value in defaults.items():
        if keys := next((keys for keys in rules if re.fullmatch(keys, key)), None):
            rule = rules[keys]
            settings[key] = rule(value, defaults) if callable(rule) else rule
    return settings


def kinds_of_block(config: Any) -> dict[str, list[Any]]:
    """For each list that describes the blocks, its distinct entries in their order."""
    lists = {k: v for k, v in vars(config).items() if re.fullmatch(_KINDS, k) and v}
    return {key: list(dict.fromkeys(value)) for key, value in lists.items()}


def _with_blocks(default: Any, count: int, settings: Mapping[str, Any]) -> Any:
    counts = {key: count for key in _defaults(default) if re.fullmatch(_BLOCKS, key)}
    config = type(default)(**copy.deepcopy({**settings, **counts}))
    if not (blocks := config.to_dict().get("per_layer_config")):
        return config
    own = {}
    for block, sizes in blocks.items():
        shrunk = _shrunk(_defaults(default) | sizes, _PER_BLOCK)
        own[block] = {key: shrunk.get(key, value) for key, value in sizes.items()}
    return type(default)(**copy.deepcopy({**settings, **counts}), per_layer_config=own)


def _text_config(default: Any) -> Any:
    """Has the fewest blocks among which every kind of the default's appears.

    Where it can, the config class lays the blocks out, so that its lists agree with keys such as
    `sliding_window_pattern`, which vLLM may read in their place.
    """
    defaults, kinds = _defaults(default), kinds_of_block(default)
    settings = _shrunk(defaults, _TEXT)
    for key in _HYBRIDS.keys() & defaults.keys():
        if "layer_types" in defaults and len(kinds.get("layer_types", ())) < 2:
            kinds["layer_types"] = _HYBRIDS[key]
    for count in _BLOCK_COUNTS:
        try:
            config = _with_blocks(default, count, settings)
        except Exception:
            # A config class has its own checks, and its own errors, for a count that is too low.
            continue
        found = kinds_of_block(config)
        if all(set(found.get(key, ())) >= set(each) for key, each in kinds.items()):
            return config
    # A block that reads another's keys and values comes after one of each kind.
    count = max([_BLOCK_COUNTS[0], *map(len, kinds.values())])
    count += settings.get("num_kv_shared_layers", 0)
    lists = {key: (each * count)[:count] for key, each in kinds.items()}
    return _with_blocks(default, count, settings | lists)


def tiny_config(model_type: str) -> Any:
    default: Any = CONFIG_MAPPING[model_type]()
    parts = {k: v for k, v in vars(default).items() if isinstance(v, PreTrainedConfig)}
    if "text_config" not in parts:
        return _text_config(default)
    # vLLM needs a vision tower even where the default has none.
    if "vision_config" in default.sub_configs.keys() - parts.keys():
        parts["vision_config"] = default.sub_configs["vision_config"]()
    text = _text_config(parts.pop("text_config"))
    towers = {key: type(v)(**_shrunk(_defaults(v), _TOWERS)) for key, v in parts.items()}
    return type(default)(**_shrunk(_defaults(default), _TEXT), **towers, text_config=text)
