"""Translates the config of one model type into that of an equivalent one."""

from typing import Any

from ..refusals import REFUSALS
from .names import Rules

Config = dict[str, Any]

_TOKENS = "bos_token_id", "eos_token_id", "pad_token_id"
_LLAMA = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
)


def _take(config: Config, *keys: str, **renamed: str) -> Config:
    sources = {key: key for key in (*keys, *_TOKENS)} | renamed
    return {key: config[source] for key, source in sources.items() if source in config}


def _require(config: Config, **values: Any) -> None:
    for key, value in values.items():
        if config.get(key, value) != value:
            details = {"key": key, "value": config[key], "needed": value}
            refusal = REFUSALS["no-equivalent"]
            raise refusal.error("config.json", model_type=config["model_type"], **details)


def _rope(theta: float, **more: Any) -> Config:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": float(theta), **more}}


def _as(model_type: str, architecture: str) -> Config:
    return {"model_type": model_type, "architectures": [architecture]}


def qwen_as_qwen2(config: Config) -> Config:
    _require(config, no_bias=True, rotary_pct=1.0, use_cache_quantization=False)
    shape = _take(
        config,
        "vocab_size",
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        num_key_value_heads="num_attention_heads",
        rms_norm_eps="layer_norm_epsilon",
        # Its dynamic NTK and log-n scaling begin only beyond this length.
        max_position_embeddings="seq_length",
    )
    shape["intermediate_size"] = config["intermediate_size"] // 2
    return _as("qwen2", "Qwen2ForCausalLM") | shape | _rope(config.get("rotary_emb_base", 10000))


def baichuan_as_llama(config: Config) -> Config:
    # The 13B models use ALiBi, so their configs have no maximum of position embeddings.
    if "max_position_embeddings" not in config:
        raise REFUSALS["baichuan-alibi"].error("config.json")
    return _as("llama", "LlamaForCausalLM") | _take(config, *_LLAMA) | _rope(10000)


def internlm2_config(config: Config) -> Config:
    """A llama config that names vLLM's InternLM2 class, so that it loads without remote code."""
    _require(config, bias=False)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    # Dynamic scaling is dropped: the model applies it only beyond max_position_embeddings, but
    # vLLM would apply it at every position.
    scaling = {"rope_type": kind, "factor": rope["factor"]} if kind == "linear" else {}
    theta = config.get("rope_theta") or rope.get("rope_theta", 10000)
    return _as("llama", "InternLM2ForCausalLM") | _take(config, *_LLAMA) | _rope(theta, **scaling)


def chatglm_config(config: Config) -> Config:
    if "position_encoding_2d" in config:
        raise REFUSALS["first-chatglm"].error("config.json")
    _require(
        config,
        rmsnorm=True,
        post_layer_norm=True,
        add_bias_linear=False,
        apply_residual_connection_post_layernorm=False,
        pre_seq_len=None,
    )
    # The model's own code rotates neighbouring pairs whatever this says; vLLM obeys it.
    return config | _as("chatglm", "ChatGLMModel") | {"original_rope": True}


def chatglm_as_glm(config: Config) -> Config:
    grouped = config.get("multi_query_attention")
    shape = _take(
        config,
        "hidden_size",
        "num_attention_heads",
        "tie_word_embeddings",
        vocab_size="padded_vocab_size",
        intermediate_size="ffn_hidden_size",
        num_hidden_layers="num_layers",
        num_key_value_heads="multi_query_group_num" if grouped else "num_attention_heads",
        head_dim="kv_channels",
        rms_norm_eps="layernorm_epsilon",
        max_position_embeddings="seq_length",
    )
    rope = _rope(10000 * config.get("rope_ratio", 1), partial_rotary_factor=0.5)
    rest = {"attention_bias": config.get("add_qkv_bias", False), "pad_token_id": None}
    return _as("glm", "GlmForCausalLM") | shape | rope | rest


def mllama_as_llama(config: Config) -> Config:
    text = config.get("text_config", config)
    blocks = text["num_hidden_layers"] - len(text["cross_attention_layers"])
    shape = _take(text, *_LLAMA, "rope_parameters") | {"num_hidden_layers": blocks}
    return _as("llama", "LlamaForCausalLM") | shape


def mllama_text_names(config: Config) -> Rules:
    """Without an image, the model skips its cross-attention blocks."""
    text = config.get("text_config", config)
    crossing = text["cross_attention_layers"]
    kept = [block for block in range(text["num_hidden_layers"]) if block not in crossing]
    return [
        (r"\.(vision_model|multi_modal_projector)\.", None),
        (r"\.language_model\.", "."),
        *((rf"\.layers\.{block}\.", None) for block in crossing),
        *((rf"\.layers\.{old}\.", f".layers.{new}.") for new, old in enumerate(kept)),
    ]


def zamba2_prefixes(config: Config) -> Rules:
    """vLLM numbers the Mamba layers on from the count of the blocks that have attention."""
    kinds = config["layers_block_type"]
    first = kinds.count("hybrid")
    numbers = [(rf"\.model\.layers\.{at}\.", f".{first + at}.") for at in range(len(kinds))]
    return [*numbers, (r"\.(mamba_decoder\.)?mamba\.", ".mixer.")]


def falcon_h1_prefixes(config: Config) -> Rules:
    """vLLM numbers the Mamba layers on from the last block, since each needs a cache of its own."""
    blocks = config["num_hidden_layers"]
    mamba = [(rf"\.layers\.{at}\.mamba\.", f".{blocks + at}.mixer.") for at in range(blocks)]
    return [*mamba, (r"\.self_attn\.", ".")]
