"""Sectioned and copied layers, kinds of expert, and what the reference platform lacks."""

import json
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.activations import ACT2FN

from brevitas_vllm import RefusedError, export, prepare
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.errors import EngineError
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm.models.architectures import ARCHITECTURES
from brevitas_vllm.numerics.expert_activations import ExpertActivation
from brevitas_vllm.plugin.dense_method import partition_edges
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm.reference_platform.gaps import naming_missing_kernels
from brevitas_vllm_fixtures.building import LayerQuantization, apply_plan
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import SCHEMES
from sweep.tiny import tiny_config
from tests.support.comparing import verified


def exported(model, folder, plan):
    with warnings.catch_warnings(action="ignore"):
        export(apply_plan(model, plan), folder)
    return Checkpoint(folder)


@pytest.mark.parametrize(
    ("heights", "partitions", "edges"),
    [
        ([8, 2, 2], [8, 2, 2], [0, 1, 2, 3]),
        ([22], [8, 8, 2, 2, 2], [0, 5]),
        ([16, 8], [4, 4, 8, 8], [0, 3, 4]),
        ([None, 8], [4, 4, 8, 8], [0, 3, 4]),
        ([16, None], [4, 4, 8, 8], [0, 3, 4]),
        ([None, 2, None], [8, 2, 2], [0, 1, 2, 3]),
        ([12, 12], [4, 4, 8, 8], None),
        ([8], [8, 2], None),
    ],
)
def test_layers_are_matched_with_partitions(heights, partitions, edges):
    assert partition_edges(heights, partitions) == edges


def test_each_activation_of_an_expert_is_that_of_transformers():
    x = 6 * torch.randn(9, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    gate, up = x.chunk(2, dim=1)
    for ours, theirs in {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh"}.items():
        assert torch.equal(ExpertActivation(ours)(x), ACT2FN[theirs](gate) * up)
    assert torch.equal(ExpertActivation("relu2_no_mul")(x), ACT2FN["relu2"](x))
    gpt_oss = tiny_model("gpt_oss", torch.bfloat16, 1).model.layers[0].mlp.experts
    expected = gpt_oss._apply_gate(torch.stack([gate, up], dim=2).flatten(1))
    assert torch.equal(ExpertActivation("swigluoai")(x), expected)
    assert torch.equal(ExpertActivation("swigluoai_uninterleave", 7, 1.702, 1)(x), expected)
    assert not ExpertActivation("situ").is_known


@pytest.mark.parametrize(
    ("activation", "config", "ignored"),
    [
        (("silu",), {"hidden_act": "swish", "swiglu_limit": None}, []),
        (("silu",), {"hidden_act": "gelu"}, ["hidden_act=gelu"]),
        (("silu",), {"swiglu_limit": 10.0}, ["swiglu_limit=10.0"]),
        (("silu", 10.0), {"swiglu_limit": 10}, []),
        (("gelu_tanh",), {"hidden_activation": "gelu_pytorch_tanh"}, []),
        (("gelu_tanh",), {"hidden_activation": "gelu"}, ["hidden_activation=gelu"]),
        (("relu2_no_mul",), {"hidden_act": "silu", "mlp_hidden_act": "relu2"}, []),
        (("swigluoai",), {"hidden_act": "silu", "swiglu_limit": 7.0, "swiglu_alpha": 1.702}, []),
        (("swigluoai",), {"swiglu_alpha": 1.0}, ["swiglu_alpha=1.0"]),
    ],
)
def test_a_setting_that_vllms_experts_ignore_is_found(activation, config, ignored):
    assert list(ExpertActivation(*activation).contradicted(config)) == ignored


@pytest.mark.full
def test_experts_whose_activation_vllm_ignores_are_refused(engines, tmp_path):
    model = prepare(tiny_model("mixtral", torch.float32, 1, hidden_act="gelu"))
    exported(model, tmp_path, dict.fromkeys(linear_names(model), SCHEMES["w8a16"]))
    with pytest.raises(RefusedError, match="the config has hidden_act=gelu, which vLLM's experts"):
        verified(engines, tmp_path, tp=1)


@pytest.mark.full
@pytest.mark.parametrize("is_prepared", [True, False])
@pytest.mark.parametrize("architecture", ["gpt_oss", "llama4", "nemotron_h"])
def test_float_experts_of_each_layout_are_served(engines, tmp_path, architecture, is_prepared):
    model = tiny_model(architecture, torch.bfloat16, 2 + (architecture == "nemotron_h"))
    plan = dict.fromkeys(linear_names(model), SCHEMES["w8a16"])
    checkpoint = exported(prepare(model) if is_prepared else model, tmp_path, plan)
    is_fused = any(name.endswith("experts.down_proj") for name in checkpoint.headers)
    assert is_fused == (architecture == "gpt_oss")
    assert verified(engines, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("float_layer", ["in_proj_qkv", "in_proj_z"])
def test_a_float_layer_may_have_any_number_of_partitions(engines, tmp_path, float_layer):
    model = tiny_model("qwen3_5", torch.float32, 2)
    names = [name for name in linear_names(model) if not name.endswith(float_layer)]
    exported(model, tmp_path, dict.fromkeys(names, SCHEMES["w8a8"]))
    assert verified(engines, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(
    ("architecture", "layer"),
    [("gemma4_moe", "1.self_attn.k_proj"), ("granitemoehybrid", "0.mamba.in_proj")],
)
@pytest.mark.parametrize("scale", ["static", "dynamic"])
def test_an_output_quantizer_on_repeated_outputs(engines, tmp_path, architecture, layer, scale):
    granularity = {"static": "per_tensor", "dynamic": "per_row"}[scale]
    output = {
        "input_bit_width": 8,
        "input_scale_type": scale,
        "input_quant_granularity": granularity,
    }
    plan = {f"model.layers.{layer}": LayerQuantization({}, output=output)}
    exported(tiny_model(architecture, torch.float32), tmp_path, plan)
    if scale == "static":
        assert verified(engines, tmp_path)
    else:
        with pytest.raises(RefusedError, match=f"{layer}: vLLM computes some of this layer's out"):
            verified(engines, tmp_path)


def test_what_vllm_reads_elsewhere_than_transformers_is_written_there(tmp_path):
    for name in "deepseek_v3", "llama4":
        model = tiny_model(name, torch.float32, 1)
        exported(model, tmp_path / name, {linear_names(model)[0]: SCHEMES["w8a16"]})
    assert Checkpoint(tmp_path / "deepseek_v3").config["scoring_func"] == "sigmoid"
    generation = json.loads((tmp_path / "llama4/generation_config.json").read_bytes())
    assert generation["attn_temperature_tuning"] is True


@pytest.mark.parametrize("model_type", ["ernie4_5_moe", "llama4_text", "nemotron_h"])
def test_a_checkpoint_with_fused_experts_and_the_models_own_names_opens(
    tmp_path, monkeypatch, model_type
):
    """Earlier releases wrote these types so."""
    model = AutoModelForCausalLM.from_config(tiny_config(model_type)).eval()
    with monkeypatch.context() as earlier:
        earlier.delitem(ARCHITECTURES, model_type, raising=False)
        earlier.setattr("brevitas_vllm.exporting.live.float_tensors.as_stored", lambda _: None)
        checkpoint = exported(model, tmp_path, {linear_names(model)[0]: SCHEMES["w8a16"]})
    rebuilt = dict(rebuilt_reference(checkpoint).model.named_parameters())
    fused = {name: tensor for name, tensor in model.named_parameters() if ".experts." in name}
    assert fused
    assert all(torch.equal(rebuilt[name], tensor) for name, tensor in fused.items())


def test_a_layer_that_runs_twice_is_refused_for_that(tmp_path):
    looped = AutoModelForCausalLM.from_config(tiny_config("dory")).eval()
    with pytest.raises(RefusedError, match="more than once for a token"):
        exported(looped, tmp_path, dict.fromkeys(linear_names(looped), SCHEMES["w8a16"]))


def test_a_missing_kernel_is_named():
    def launch():
        launch[(1,)]()

    named = "Triton kernel that launch in test_layer_kinds"
    with pytest.raises(NotImplementedError, match=named), naming_missing_kernels():
        launch()
    with (
        pytest.raises(NotImplementedError, match=r"operator _C\.no_such"),
        naming_missing_kernels(),
    ):
        torch.ops._C.no_such()
    with pytest.raises(AttributeError), naming_missing_kernels():
        launch.no_such()


@pytest.mark.full
def test_what_the_platform_lacks_stops_the_engine_from_starting(engines, tmp_path):
    model = prepare(AutoModelForCausalLM.from_config(tiny_config("beam")).eval())
    exported(model, tmp_path, dict.fromkeys(linear_names(model), SCHEMES["w8a16"]))
    with pytest.raises(EngineError, match="The reference platform lacks the Triton kernel that"):
        verified(engines, tmp_path, tp=1)
