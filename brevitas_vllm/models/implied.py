"""Values that transformers' model has built in or derives, but that vLLM's reads from config.json.

A publisher's config usually has them. One that transformers' own class has made does not.
"""

from collections.abc import Callable
from typing import Any

from .configs import Config

_SIGMOID_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def _dense_blocks(config: Any) -> Config:
    return {"first_k_dense_replace": [*config.mlp_layer_types, "sparse"].index("sparse")}


def _head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _minimax_m2(config: Any) -> Config:
    rotary_dim = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    return {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": rotary_dim}


def _hy_v3(config: Any) -> Config:
    routing = {"route_norm": True, "expert_hidden_dim": config.moe_intermediate_size}
    return _dense_blocks(config) | routing | {"qk_norm": True}


# By the model type of the text config.
_IMPLIED: dict[str, Callable[[Any], Config]] = {
    "afmoe": lambda _: {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": lambda c: {"n_group": c.n_group or 1, "topk_group": c.topk_group or 1},
    "deepseek_v3": lambda _: _SIGMOID_ROUTING,
    "glm4_moe": lambda c: {"head_dim": _head_dim(c)},
    "glm4_moe_lite": lambda c: _dense_blocks(c) | _SIGMOID_ROUTING,
    "hy_v3": _hy_v3,
    "lfm2": lambda c: dict.fromkeys(("conv_dim", "block_dim"), c.hidden_size),
    "minimax_m2": _minimax_m2,
    "qwen3_vl_moe_text": lambda _: {"norm_topk_prob": True},
    "sarvam_mla": lambda _: _SIGMOID_ROUTING,
}


def implied_values(config: Any) -> Config:
    """For the text config of a transformers config."""
    text = config.get_text_config()
    return _IMPLIED[text.model_type](text) if text.model_type in _IMPLIED else {}


def with_implied_values(stored: Config, config: Any) -> Config:
    """`stored` is `config` as config.json is to have it."""
    if (values := implied_values(config)) and "text_config" in stored:
        return stored | {"text_config": stored["text_config"] | values}
    return stored | values
