"""The reason that each float tensor gets, by the names and shapes of real checkpoints."""

from types import SimpleNamespace

import pytest

from brevitas_vllm.checkpoint.float_share import FloatShare, FloatTensor, float_share

VECTOR, MATRIX, CUBE = (8,), (8, 8), (4, 8, 8)
BLOCK = "model.layers.0"
# These form one checkpoint, because a `gate` is a router only if experts stand beside it.
TENSORS = {
    "embedding": {
        "model.embed_tokens.weight": MATRIX,
        "model.language_model.embed_tokens_per_layer.weight": MATRIX,
        "model.decoder.embed_positions.weight": MATRIX,
        "model.tok_embeddings.weight": MATRIX,
        "transformer.wte.weight": MATRIX,
        "transformer.wpe.weight": MATRIX,
        "transformer.embedding.word_embeddings.weight": MATRIX,
        "gpt_neox.embed_in.weight": MATRIX,
        "backbone.embeddings.weight": MATRIX,
    },
    "head": {
        "lm_head.weight": MATRIX,
        "language_model.lm_head.weight": MATRIX,
        "embed_out.weight": MATRIX,
        "output.weight": MATRIX,
        "transformer.output_layer.weight": MATRIX,
    },
    "tower": {
        "model.visual.blocks.0.attn.qkv.weight": MATRIX,
        "model.visual.blocks.0.norm1.bias": VECTOR,
        "model.visual.patch_embed.proj.weight": (8, 3, 2, 4, 4),
        "model.vision_tower.embeddings.patch_embedding.weight": MATRIX,
    },
    "router": {
        f"{BLOCK}.block_sparse_moe.gate.weight": MATRIX,
        f"{BLOCK}.mlp.gate.wg.weight": MATRIX,
        f"{BLOCK}.mlp.router.bias": VECTOR,
        f"{BLOCK}.feed_forward.router.weight": MATRIX,
        f"{BLOCK}.router.proj.weight": MATRIX,
        "backbone.layers.1.mixer.gate.weight": MATRIX,
    },
    "recurrent": {
        "backbone.layers.0.mixer.conv1d.weight": (8, 1, 4),
        "backbone.layers.0.mixer.A_log": MATRIX,
        "backbone.layers.0.mixer.D": VECTOR,
        f"{BLOCK}.linear_attn.dt_bias": VECTOR,
        f"{BLOCK}.conv.conv.weight": (8, 1, 3),
    },
    "vector": {
        "transformer.word_embeddings_layernorm.weight": VECTOR,
        "lm_head.bias": VECTOR,
        f"{BLOCK}.self_attn.q_norm.weight": MATRIX,
        f"{BLOCK}.self_attn.sinks": VECTOR,
        f"{BLOCK}.mlp.experts.gate_up_proj_bias": MATRIX,
    },
    "fused_experts": {
        f"{BLOCK}.mlp.experts.gate_up_proj": CUBE,
        f"{BLOCK}.block_sparse_moe.input_linear.weight": CUBE,
        "backbone.layers.1.mixer.experts.up_proj": CUBE,
    },
    "experts": {f"{BLOCK}.block_sparse_moe.experts.3.gate_proj.weight": MATRIX},
    "linear": {
        "model.layers.1.mlp.gate.weight": MATRIX,
        "model.decoder.project_out.weight": MATRIX,
        "transformer.h.0.attn.c_attn.weight": MATRIX,
        f"{BLOCK}.attention.output.weight": MATRIX,
        f"{BLOCK}.conv.in_proj.weight": MATRIX,
        f"{BLOCK}.mlp.shared_expert_gate.weight": (1, 8),
        f"{BLOCK}.mlp.shared_experts.gate_proj.weight": MATRIX,
        f"{BLOCK}.shared_mlp.input_linear.weight": MATRIX,
    },
    "other": {f"{BLOCK}.self_attn.slope_rate": (8, 1, 1)},
}


def share_of(shapes):
    headers = {name: SimpleNamespace(shape=shape) for name, shape in shapes.items()}
    return float_share(
        SimpleNamespace(headers=headers, float_names=lambda: list(shapes), layers={}, config={})
    )


def test_each_tensor_gets_its_reason():
    share = share_of({name: shape for own in TENSORS.values() for name, shape in own.items()})
    assert {key: {x.name: x.shape for x in own} for key, own in share.groups.items()} == TENSORS


@pytest.mark.parametrize(
    ("quantized", "left", "shown"),
    [(99_999, 1, [">99.9%", "<0.1%"]), (3, 1, ["75.0%", "25.0%"]), (0, 1, ["0.0%", "100.0%"])],
)
def test_rounding_hides_nothing(quantized, left, shown):
    share = FloatShare(quantized, {"vector": (FloatTensor("norm.weight", (left,)),)})
    assert [line.split()[0] for line in share.lines()][:2] == shown


def test_the_examples_are_the_largest_and_the_rest_is_counted():
    sizes = {"a": 1, "b": 3, "c": 2}
    shapes = {f"h.{n}.{key}.weight": (size,) for n in range(4) for key, size in sizes.items()}
    examples = [line.strip() for line in share_of(shapes).lines()][2:]
    assert examples == ["h.{0-3}.b.weight", "h.{0-3}.c.weight, and 4 more"]


def test_a_name_stays_text():
    assert list(share_of({"a\x1b[2J\nb": VECTOR}).lines())[-1].strip() == r"a\x1b[2J\nb"
