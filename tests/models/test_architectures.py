"""What is particular to some model types, besides their conformance cases."""

import json
import re
import shutil
import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, MllamaForCausalLM

from brevitas_vllm import RefusedError, export, prepare
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.models.configs import internlm2_config
from brevitas_vllm.numerics.bounds import bound_from, compare_relative
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm_fixtures import remote
from brevitas_vllm_fixtures.building import apply_plan, quantized_model
from brevitas_vllm_fixtures.model_types import SHAPE
from brevitas_vllm_fixtures.models import tiny_model, tiny_processor
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES
from tests.support.comparing import verified


def rope(theta, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


def by_kv_head(fused):
    grouped = fused.view(4, 5, 16, -1)
    return [part.flatten(0, 2) for part in (grouped[:, :3], grouped[:, 3:4], grouped[:, 4:])]


# The equivalent type and config, then the order in which its tensors are the published model's.
EQUIVALENTS = {
    "qwen": (
        {"model_type": "qwen2", "num_key_value_heads": 12, **rope(5000)},
        "wte c_attn.w c_attn.b attn.c_proj w2 w1 mlp.c_proj ln_1 ln_2 ln_f lm_head",
        lambda fused: fused.chunk(3),
    ),
    "baichuan": (
        {"model_type": "llama"},
        "embed W_pack o_proj gate up_proj down input_l post model.norm lm_head",
        lambda fused: fused.chunk(3),
    ),
    "chatglm": (
        {"model_type": "glm", "num_key_value_heads": 2, "head_dim": 16}
        | rope(5e5, partial_rotary_factor=0.5),
        "word value.w value.b dense.w h_to_4h 4h_to_h input_l post final output_layer",
        lambda fused: fused.split([192, 32, 32]),
    ),
    "internlm2": (
        {"model_type": "llama", "num_key_value_heads": 4, **rope(5e4)},
        "tok wqkv wo w1 w3 w2 attention_norm ffn_norm model.norm output",
        by_kv_head,
    ),
}


@pytest.mark.parametrize("name", remote.REMOTE)
@torch.no_grad()
def test_our_model_of_a_published_layout_equals_its_equivalent_in_transformers(name):
    """Through a mapping of its own, so that the plugin's table is not its own oracle."""
    settings, order, split = EQUIVALENTS[name]
    ours = tiny_model(name, torch.float32, blocks=1)
    config = AutoConfig.for_model(
        **SHAPE, **settings, intermediate_size=240, num_hidden_layers=1, rms_norm_eps=1e-5
    )
    theirs = AutoModelForCausalLM.from_config(config).eval()
    tensors = []
    for part in order.split():
        (tensor,) = (value for key, value in ours.state_dict().items() if part in key)
        is_qkv = re.match("c_attn|W_pack|value|wqkv", part)
        tensors.append(split(tensor) if is_qkv else [tensor])
    if len(tensors[2]) == 3:  # biases follow their weights
        tensors[1:3] = zip(*tensors[1:3], strict=True)
    for parameter, tensor in zip(theirs.parameters(), (t for g in tensors for t in g), strict=True):
        parameter.copy_(tensor)
    if name == "baichuan":
        theirs.lm_head.weight /= theirs.lm_head.weight.norm(dim=1, keepdim=True)
    tokens = torch.arange(3, 40)[None]
    actual, served = (model(input_ids=tokens).logits[0] for model in (ours, theirs))
    precise = theirs.double()(tokens).logits[0]
    assert compare_relative(actual, precise, bound_from(served, precise)).ok


def test_internlm2_keeps_linear_rope_scaling_and_not_dynamic():
    for kind, kept in (("linear", {"rope_type": "linear", "factor": 2}), ("dynamic", {})):
        config = internlm2_config({"rope_theta": 1e6, "rope_scaling": {"type": kind, "factor": 2}})
        assert config["rope_parameters"] == {"rope_type": "default", "rope_theta": 1e6} | kept


@pytest.mark.parametrize("architecture", ["mixtral", "deepseek_v2"])
def test_experts_left_in_float_get_a_warning_and_are_served(engines, tmp_path, architecture):
    model = tiny_model(architecture, torch.bfloat16, blocks=2)
    apply_plan(model, dict.fromkeys(linear_names(model), SCHEMES["w8a16"]))
    sizes = {name: p.numel() for name, p in model.named_parameters() if "_quant" not in name}
    left = sum(n for name, n in sizes.items() if re.search(r"\.experts\.|\.gate\.", name))
    share = f"{left / sum(sizes.values()):.0%} of the parameters are in float, such as .*experts"
    with pytest.warns(UserWarning, match=share):
        export(model, tmp_path)
    assert verified(engines, tmp_path)


def test_a_model_that_is_quantized_throughout_gets_no_warning(tmp_path):
    model = quantized_model("qwen2_moe", torch.float32, [SCHEMES["w8a16"]])
    with warnings.catch_warnings(action="error", category=UserWarning):
        export(model, tmp_path)


def test_a_calibrated_scale_of_one_is_not_taken_for_a_made_up_one(tmp_path):
    model = quantized_model("mixtral", torch.float32, [SCHEMES["w8a8-static"]])
    for name, parameter in model.model.layers[0].mlp.experts.named_parameters():
        if "input_quant" in name:
            parameter.data.fill_(1)
    export(model, tmp_path)
    assert (
        Checkpoint(tmp_path).extras.read(
            "model.layers.0.block_sparse_moe.experts.0.up_proj.input_scale"
        )
        == 1 / 128
    )


def test_mla_refuses_an_input_quantizer_with_the_way_out(engines, tmp_path):
    way_out = "kv_b_proj: with MLA.* VLLM_MLA_DISABLE=1"
    with pytest.warns(UserWarning, match=way_out):
        export(quantized_model("deepseek_v2_lite", torch.float32, [SCHEMES["w8a8"]]), tmp_path)
    with pytest.raises(RefusedError, match=way_out):
        verified(engines, tmp_path, tp=1)


def test_groups_of_outputs_that_vllm_reorders_are_refused(engines, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        export(quantized_model("bloom", torch.float32, [FEATURES["output-groups"]]), tmp_path)
    with pytest.raises(RefusedError, match="query_key_value: vLLM reorders this layer's outputs"):
        verified(engines, tmp_path, tp=1)


def test_mllamas_text_model_alone_is_laid_out_as_llama(tmp_path):
    model = MllamaForCausalLM(tiny_model("mllama", torch.float32, 3).config.text_config).eval()
    apply_plan(model, dict.fromkeys(linear_names(model), SCHEMES["w8a16"]))
    with pytest.warns(UserWarning, match="vLLM cannot run its images"):
        export(model, tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    assert (config.model_type, config.num_hidden_layers) == ("llama", 2)


def test_a_type_in_no_table_takes_the_general_path(engines, tmp_path):
    shape = {"intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = AutoConfig.for_model("olmoe", **SHAPE, **shape, num_experts=4, num_hidden_layers=1)
    model = prepare(AutoModelForCausalLM.from_config(config).eval())
    export(apply_plan(model, dict.fromkeys(linear_names(model), SCHEMES["w8a8"])), tmp_path)
    assert verified(engines, tmp_path)


@pytest.mark.full(but=["qwen2_vl", "bloom"])
@pytest.mark.parametrize("architecture", ["hunyuan_v1_moe", "deepseek_v2", "qwen2_vl", "bloom"])
def test_quantize_prepares_the_model_and_verify_needs_no_live_one(engines, tmp_path, architecture):
    model = tiny_model(architecture, torch.bfloat16)
    for part in filter(None, (model, tiny_processor(model))):
        part.save_pretrained(tmp_path / "float")
    out = tmp_path / "out"
    assert main(["quantize", str(tmp_path / "float"), "--scheme=w8a8", f"-o={out}"]) == 0
    assert Checkpoint(out).layers.keys() == set(linear_names(prepare(model)))
    report = verified(engines, out)
    assert report, str(report)
    assert "Note: " not in str(report)


def test_a_recipe_quantizes_and_calibrates_experts(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "float", ignore=shutil.ignore_patterns("model*"))
    tiny_model("hunyuan_v1_moe", torch.float32, 1).save_pretrained(folder)
    (tmp_path / "text").write_text(" ".join(f"w{number}" for number in range(370)))
    recipe = {"input_bit_width": 8, "act_calibration": True, "nsamples": 4, "seqlen": 32}
    (tmp_path / "recipe").write_text(json.dumps(recipe))
    options = [f"--config={tmp_path}/recipe", f"--calibration={tmp_path}/text"]
    assert main(["quantize", str(folder), *options, f"-o={tmp_path}/out"]) == 0
    checkpoint = Checkpoint(tmp_path / "out")
    names = [f"model.layers.0.mlp.experts.{number}.down_proj.input_scale" for number in range(4)]
    assert len({float(checkpoint.extras.read(name)) for name in names}) == 4
    assert not any(".gate." in name for name in checkpoint.layers)


def test_remote_code_runs_only_when_asked_for(engines, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    model = tiny_model("chatglm", torch.float32, 1)
    model.config.auto_map = {
        "AutoConfig": "remote.ChatGLMConfig",
        "AutoModelForCausalLM": "remote.ChatGLMForConditionalGeneration",
    }
    model.save_pretrained(tmp_path / "float")
    shutil.copy(remote.__file__, tmp_path / "float")
    command = ["quantize", str(tmp_path / "float"), "--scheme=w8a16", f"-o={tmp_path}/out"]
    assert main(command) == 2
    assert "--trust-remote-code" in capsys.readouterr().err
    assert main([*command, "--trust-remote-code"]) == 0
    assert not list((tmp_path / "out").glob("*.py"))
    assert verified(engines, tmp_path / "out", tp=1)
