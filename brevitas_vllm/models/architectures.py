"""The model types that need more than the general path, and what each needs.

This table does not say how vLLM fuses, reorders or transposes a layer. The plugin finds that out
as it loads the model, with `row_order_probe`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import RefusedError
from . import configs
from .configs import Config
from .names import EXPERTS_FROM_W123, Rules, swaps

IMAGE_SIZE = 56, 84


@contextmanager
def _reading_config() -> Iterator[None]:
    """The translations do nothing but read values, so these errors can only be the file's."""
    try:
        yield
    except (KeyError, TypeError) as error:
        problem = "it has no" if isinstance(error, KeyError) else "a value has the wrong type:"
        raise RefusedError(
            f"config.json describes no model: {problem} {error}. Restore the file that was saved "
            "with these weights."
        ) from error


@dataclass(frozen=True)
class Layout:
    """Translates a model's config and tensor names to those of an equivalent model type."""

    config: Callable[[Config], Config] | None = None
    names: Rules | Callable[[Config], Rules] = ()

    def rules(self, config: Config) -> Rules:
        with _reading_config():
            return self.names(config) if callable(self.names) else self.names

    def translate(self, config: Config) -> Config:
        with _reading_config():
            return (self.config or dict)(config)


def contiguous_qkv(heads: int, kv_heads: int, head_size: int) -> list[Tensor]:
    rows = torch.arange((heads + 2 * kv_heads) * head_size)
    return list(rows.split([heads * head_size, kv_heads * head_size, kv_heads * head_size]))


def qkv_by_kv_head(heads: int, kv_heads: int, head_size: int) -> list[Tensor]:
    rows = torch.arange((heads + 2 * kv_heads) * head_size).view(kv_heads, -1, head_size)
    return [part.flatten() for part in rows.split([heads // kv_heads, 1, 1], dim=1)]


@dataclass(frozen=True)
class Architecture:
    # From the live model to the checkpoint.
    stored: Layout = Layout()
    # From the checkpoint to the transformers model that rebuilds it.
    rebuilt: Layout = Layout()
    # Keys of the text config that vLLM's model takes from generation_config.json instead.
    generation_keys: tuple[str, ...] = ()
    # From a layer's name to the `prefix` that vLLM's model builds it with, if no mapper says so.
    vllm_prefixes: Layout = Layout()
    # The rows of q, k and v in a `qkv_proj`, if the rebuilt model has them as separate layers.
    qkv_rows: Callable[[int, int, int], list[Tensor]] = contiguous_qkv
    # The head's name, if `get_output_embeddings` does not find it.
    head: str | None = None
    # Whether vLLM can load a head only as the embedding's own float weight.
    only_tied: bool = False
    # Whether the embedding has rows past the vocabulary, which only images use.
    trims_embedding: bool = False
    # Text that stands for one image, if lockstep can follow an image through the model.
    image_prompt: str | None = None
    # That image's height and width.
    image_size: tuple[int, int] = IMAGE_SIZE
    # Options with which the processor makes a single tile of it. That is enough for `export`.
    single_tile: Mapping[str, Any] = field(default_factory=dict)
    # Patterns for the paths of layers that vLLM cannot serve quantized, and why. Presets keep them.
    float_layers: Mapping[str, str] = field(default_factory=dict)
    # Whether a router also reads what the router of the block before it computed.
    routers_carry_state: bool = False
    # What `export` and `verify` must tell the user.
    caveat: str | None = None


def _renamed(pairs: dict[str, str], **more: Any) -> Architecture:
    """From parts of transformers' names to the publisher's, which are those that vLLM knows."""
    back = {new: old for old, new in pairs.items()}
    return Architecture(Layout(names=swaps(pairs)), Layout(names=swaps(back)), **more)


_QWEN = {
    "transformer.wte": "model.embed_tokens",
    "transformer.h": "model.layers",
    "transformer.ln_f": "model.norm",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_attn": "self_attn.qkv_proj",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.w2": "mlp.gate_proj",
    "mlp.w1": "mlp.up_proj",
    "mlp.c_proj": "mlp.down_proj",
}
_CHATGLM = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder.final_layernorm": "model.norm",
    "transformer.encoder": "model",
    "transformer.output_layer": "lm_head",
    "self_attention.query_key_value": "self_attn.qkv_proj",
    "self_attention.dense": "self_attn.o_proj",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}
_INTERNLM2 = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wqkv": "self_attn.qkv_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}
# Older models save their rotary frequencies. vLLM computes them from the config instead.
_NO_FREQUENCIES: Rules = [(r"\.inv_freq\.", None)]
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_AS_W123 = swaps({"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"})
_PATCH_EMBEDDER = "patch_ln1", "patch_dense", "patch_ln2", "pos_embedding", "pos_norm"
_BIAS, _PROJECTION = "e_score_correction_bias", "embedding_projection"
_MLLAMA = Architecture(
    Layout(configs.mllama_as_llama, configs.mllama_text_names),
    trims_embedding=True,
    caveat="Only mllama's text model is served, as a llama: vLLM cannot run its images. The vision "
    "model and the cross-attention blocks are not in the checkpoint.",
)
_OTHER_NAME = "vLLM builds it under a name by which the plugin cannot find it"
_INDEXER = Architecture(
    float_layers=dict.fromkeys(
        ("*.indexer.wk", "*.indexer.weights_proj"),
        "vLLM's sparse indexer joins wk and weights_proj into one float matrix",
    )
)

ARCHITECTURES: dict[str, Architecture] = {
    "axk1": _renamed({"mlp.post_mlp_layernorm": "post_mlp_layernorm"}),
    "baichuan": Architecture(
        Layout(configs.baichuan_as_llama, [*_NO_FREQUENCIES, *swaps({"W_pack": "qkv_proj"})])
    ),
    "bloom": Architecture(only_tied=True),
    "chatglm": Architecture(
        Layout(configs.chatglm_config, _NO_FREQUENCIES),
        Layout(configs.chatglm_as_glm, swaps(_CHATGLM)),
        head="transformer.output_layer",
    ),
    **dict.fromkeys(
        ("deepseek_v32", "dots3_note", "dots3_note_text", "glm_moe_dsa", "hy_v4"), _INDEXER
    ),
    **dict.fromkeys(("dory", "ergo"), Architecture(float_layers={"*": _OTHER_NAME})),
    "ernie4_5_moe": _renamed({"gate.moe_statics": "moe_statics"}),
    "exaone_moe": _renamed({f"mlp.gate.{_BIAS}": f"mlp.{_BIAS}"}),
    "falcon_h1": Architecture(vllm_prefixes=Layout(names=configs.falcon_h1_prefixes)),
    "gemma3": _renamed(
        {"vision_tower": "vision_tower.vision_model"}, image_prompt="<start_of_image>"
    ),
    "gemma3n_text": Architecture(
        float_layers={"*": "vLLM's text model leaves out the per-layer embeddings, in float too"}
    ),
    "gemma4_unified": _renamed(
        {f"embed_vision.multimodal_embedder.{_PROJECTION}": f"embed_vision.{_PROJECTION}"}
        | {f"embed_vision.{part}": f"vision_embedder.{part}" for part in _PATCH_EMBEDDER}
    ),
    "granitemoehybrid": _renamed(
        {"router": "router.layer"}, vllm_prefixes=Layout(names=swaps({"mamba": "mixer"}))
    ),
    "hy_v3": _renamed(
        {"mlp.gate": "mlp.router.gate", _BIAS: "expert_bias", "shared_experts": "shared_mlp"}
    ),
    # Its processor enlarges any image to a row of tiles, so a flat one costs the least.
    "idefics3": Architecture(
        image_prompt="<image>", image_size=(21, 84), single_tile={"do_image_splitting": False}
    ),
    "internlm2": Architecture(
        Layout(configs.internlm2_config, _NO_FREQUENCIES),
        Layout(names=swaps(_INTERNLM2)),
        qkv_rows=qkv_by_kv_head,
        head="output",
    ),
    **dict.fromkeys(
        ("llama4", "llama4_text"), Architecture(generation_keys=("attn_temperature_tuning",))
    ),
    "longcat_flash": Architecture(
        float_layers={"*.experts.*": "the model may give an expert the same token several times"}
    ),
    "mistral3": Architecture(image_prompt="[IMG]"),
    "laguna": _renamed({f"gate.{_BIAS}": f"experts.{_BIAS}", "shared_experts": "shared_expert"}),
    "lfm2_moe": Architecture(Layout(names=_AS_W123), Layout(names=EXPERTS_FROM_W123)),
    "lfm3": _renamed({"self_attn.g_proj": "self_attn.gate_proj"}),
    "minimax_m2": Architecture(
        Layout(names=[*swaps({"mlp": "block_sparse_moe"}), *_AS_W123]),
        Layout(names=[*swaps({"block_sparse_moe": "mlp"}), *EXPERTS_FROM_W123]),
        vllm_prefixes=Layout(names=swaps({"block_sparse_moe": "mlp"})),
    ),
    "mixtral": _renamed({"mlp": "block_sparse_moe"}),
    "mllama": _MLLAMA,
    "mllama_text_model": _MLLAMA,
    "olmo_hybrid": Architecture(
        vllm_prefixes=Layout(
            names=[
                (r"\.([ab]_proj)\.", r".in_proj_ba.\1."),
                *swaps({"linear_attn.o_proj": "linear_attn.out_proj"}),
            ]
        )
    ),
    "qwen": Architecture(
        Layout(configs.qwen_as_qwen2, [*_NO_FREQUENCIES, *swaps(_QWEN)]), head="lm_head"
    ),
    **dict.fromkeys(
        ("qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        Architecture(image_prompt=_QWEN_IMAGE),
    ),
    "zamba2": Architecture(
        vllm_prefixes=Layout(names=configs.zamba2_prefixes),
        float_layers={"*.shared_transformer.*": _OTHER_NAME},
    ),
    "zaya": Architecture(
        float_layers={"*.self_attn.qkv_proj.*": _OTHER_NAME}, routers_carry_state=True
    ),
}


def architecture_of(model_type: str | None) -> Architecture:
    return ARCHITECTURES.get(model_type or "", Architecture())


def head_of(model: Any) -> nn.Module | None:
    name = architecture_of(model.config.model_type).head
    head: nn.Module | None = model.get_submodule(name) if name else model.get_output_embeddings()
    return head
