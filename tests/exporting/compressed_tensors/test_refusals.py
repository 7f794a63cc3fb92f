"""Each model that compressed-tensors cannot hold exactly is refused, with the reason."""

import re
from dataclasses import replace

import pytest

from brevitas_vllm import export
from brevitas_vllm.quantization.presets import FORMATS
from brevitas_vllm.refusals.compressed_tensors import COMPRESSED_TENSORS
from brevitas_vllm_fixtures.algorithms import Rotate, correct_bias, low_rank, smooth
from brevitas_vllm_fixtures.building import LayerQuantization
from brevitas_vllm_fixtures.models import tiny_processor
from brevitas_vllm_fixtures.schemes import EMBEDDINGS, FEATURES, SCHEMES
from tests.support.converting import (
    FP8,
    NVFP4A16,
    W4A16,
    W8A16,
    convert,
    far_apart,
    like,
    one_block,
    weights,
)
from tests.support.scripts import with_attention

pytestmark = pytest.mark.filterwarnings("ignore:Besides any embedding and head")


def _o_proj(row):
    return lambda: one_block({"o_proj": row})


_TOWER = "model.visual.blocks.0.mlp.fc1"
_MXFP4 = LayerQuantization(FORMATS["mxfp4"] | {"input_bit_width": None})
# By the row of the table: a model, and a part of the message.
REFUSED = {
    "activations": (
        _o_proj(SCHEMES["w8a8"]),
        "inputs are quantized .* activation codes would differ",
    ),
    "activations/output": (_o_proj(FEATURES["output-static"]), "its outputs are quantized"),
    "attention": (
        lambda: with_attention("llama", "kv-fp8"),
        "self_attn: its attention is quantized",
    ),
    "transform": (_o_proj(replace(W8A16, before=(Rotate(),))), "goes through a rotation by 192"),
    "transform/multiplier": (_o_proj(replace(W8A16, before=(smooth,))), "through a multiplier"),
    "low-rank": (_o_proj(replace(W8A16, after=(low_rank,))), "o_proj: .* no low-rank branch"),
    "added-bias": (
        lambda: one_block({"o_proj": replace(W8A16, after=(correct_bias,))}, attention_bias=False),
        "the one that Brevitas added",
    ),
    "outside-blocks": (lambda: one_block({"head": W8A16}, more=["lm_head"]), "a quantized head"),
    "outside-blocks/embedding": (
        lambda: one_block({"embed": EMBEDDINGS["embedding-int8"]}, more=["model.embed_tokens"]),
        "a quantized embedding",
    ),
    "outside-blocks/tower": (lambda: one_block({"visual": W8A16}, "qwen2_vl", [_TOWER]), "tower"),
    "conv1d": (lambda: one_block({"c_fc": W8A16}, "gpt2"), "c_fc: it is a Conv1D"),
    "model-type": (lambda: one_block({"mlp": W8A16}, "bloom"), "This bloom model"),
    "model-type/qwen": (lambda: one_block({"mlp": W8A16}, "qwen"), "would use random weights"),
    "experts": (lambda: one_block({"experts": W8A16}, "gpt_oss"), "the experts of gpt_oss"),
    "wide-integers": (_o_proj(weights(bit_width=9)), "its weights are int9"),
    "fractional-zero-point": (_o_proj(weights(quant_type="asym")), "would shift the weights"),
    "zero-point-rows": (lambda: one_block({"up": W4A16}, intermediate_size=36), "its 36 outputs"),
    "group-dimension": (_o_proj(FEATURES["groups-dim0"]), "run along the outputs"),
    "group-size": (lambda: one_block({"down": W4A16}, intermediate_size=240), "240 inputs in"),
    "expert-inputs": (
        lambda: one_block({"experts": W8A16}, "mixtral", intermediate_size=48),
        "down_proj: it has 48 inputs",
    ),
    "minifloat-groups": (_o_proj(_MXFP4), "e2m1 per 32"),
    "nvfp4-inputs": (lambda: one_block({"down": NVFP4A16}, intermediate_size=40), "has 40 inputs"),
    "unquantized-scales": (
        _o_proj(like(NVFP4A16, weight_kwargs={})),
        "more than the 4 significant",
    ),
    "scale-range": (lambda: far_apart(1 << 15), "[qv]_proj: it has the scale .* in .*k_proj"),
    "minifloat": (_o_proj(weights(quant_format="float_fnuz_e4m3")), "up to 240"),
    "fp8-experts": (lambda: one_block({"experts": FP8}, "mixtral"), "only with quantized inputs"),
    "mixed-fused": (lambda: one_block({"q_proj": W8A16}), "in float, and .*q_proj int8 per"),
    "mixed-fused/experts": (
        lambda: one_block({"experts": W8A16, "experts.1.down": weights(bit_width=4)}, "mixtral"),
        "experts.1.down_proj: it would be int4 in groups of 32",
    ),
    # The library cannot unpack 4-bit zero-points that fill just one word.
    "decompression": (lambda: one_block({"up|gate": W4A16}, intermediate_size=8), "it fails with"),
}


def test_every_row_of_the_table_has_a_model():
    assert {f"ct-{name.partition('/')[0]}" for name in REFUSED} == COMPRESSED_TENSORS.keys()


@pytest.mark.full(but=["activations", "fractional-zero-point", "mixed-fused"])
@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_says_what_would_differ_and_leaves_nothing(name, tmp_path, capsys):
    build, message = REFUSED[name]
    model = build()
    export(model, tmp_path / "in", tiny_processor(model))
    capsys.readouterr()
    assert convert(tmp_path / "in", tmp_path / "out") == 2
    printed = capsys.readouterr().err
    assert re.search(message, printed)
    assert COMPRESSED_TENSORS[f"ct-{name.partition('/')[0]}"].way_out in printed
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
