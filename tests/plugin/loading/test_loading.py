"""A damaged checkpoint is refused by name: when it is opened, or by the engine that loads it."""

import pytest
import torch

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.checkpoint.headers import INVENTORY
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.schema import EXTRAS
from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.damage import config_of, tensors_of

DOWN = "model.layers.2.mlp.down_proj"
STATIC = "model.layers.1.self_attn.k_proj"


def serve(engines, folder, dtype="bfloat16", **arguments):
    arguments["kv_cache_memory_bytes"] = 1 << 26
    return engines.run(Job(str(folder), dtype, 2, just(Request([5, 6, 7])), engine_args=arguments))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda t: t.pop(f"{DOWN}.weight_scale"), "weight_scale is missing"),
        (EXTRAS, lambda t: t.pop(f"{STATIC}.input_scale"), "k_proj: input_scale is missing"),
        (
            "model.safetensors",
            lambda t: t.update({f"{DOWN}.weight_scale": t[f"{DOWN}.weight_scale"][:, :2]}),
            r"down_proj: weight_scale has shape \[192, 2\], but .* need \[192, 4\]",
        ),
        (
            "model.safetensors",
            lambda t: t.update({f"{DOWN}.weight": torch.zeros(1)}),
            "down_proj: weight is no part of its scheme",
        ),
    ],
)
def test_a_wrong_tensor_is_refused_on_opening(folder, file, change, message):
    with tensors_of(folder / file) as tensors:
        change(tensors)
    with pytest.raises(RefusedError, match=message):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: q.update(format_version=4), "format_version is 4"),
        (lambda q: q.update(format_version=3), "format_version is 3 if the scales of activations"),
        (lambda q: q.update(format_version=2), "format_version is 2 if attention is quantized"),
        (lambda q: q.update(colour="red"), "quantization_config.colour"),
        (lambda q: q["schemes"]["s0"]["input"]["dynamic"].update(clip=1), "dynamic.clip"),
        (lambda q: q["schemes"]["s0"]["weight"]["element"].update(bits=0), "1 to 16 bits"),
        (lambda q: q["layers"][DOWN].update(scheme="s9"), "undefined scheme 's9'"),
        (
            lambda q: q["layers"][DOWN].update(rows=1 << 40),
            "rows: .* less than or equal to 4194304",
        ),
        (lambda q: q["schemes"]["s2"]["weight"].update(group_size=1 << 40), "1 to 4194304"),
        (lambda q: q["schemes"]["s0"]["input"]["dynamic"].update(minimum=1e999), "must be finite"),
        (lambda q: q.update(quant_method="gptq"), "not a brevitas-vllm checkpoint"),
    ],
)
def test_an_unknown_config_is_refused(folder, change, message):
    with config_of(folder) as config:
        change(config["quantization_config"])
    with pytest.raises(RefusedError, match=message):
        Checkpoint(folder)


def test_a_truncated_file_is_refused(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(RefusedError, match=r"model\.safetensors"):
        Checkpoint(folder)


def test_a_changed_scheme_contradicts_its_witness(folder):
    (folder / INVENTORY).unlink()
    with config_of(folder) as config:
        config["quantization_config"]["schemes"]["s0"]["input"]["dynamic"]["divisor"] = 127
    with pytest.raises(RefusedError, match=r"witness\.input_codes: the checkpoint no longer gives"):
        rebuilt_reference(Checkpoint(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), r"model\.norm\.weight"),
        (
            lambda t: t[f"{DOWN}.weight_scale"].div_(0),
            "weight_scale has values that are not finite",
        ),
        (lambda t: t["lm_head.weight"][369].fill_(torch.nan), "lm_head.weight has values that are"),
    ],
)
def test_the_engine_refuses_what_only_loading_shows(engines, folder, change, message):
    (folder / INVENTORY).unlink()
    with tensors_of(folder / "model.safetensors") as tensors:
        change(tensors)
    with pytest.raises(RefusedError, match=message):
        serve(engines, folder)


def test_the_engine_refuses_a_fused_bias_that_is_partly_filled(engines, folder):
    (folder / INVENTORY).unlink()
    with tensors_of(folder / "model.safetensors") as tensors, config_of(folder) as config:
        del tensors[f"{STATIC}.bias"]
        config["quantization_config"]["layers"][STATIC]["bias"] = None
    with pytest.raises(RefusedError, match=r"layers\.1\.self_attn\.qkv_proj\.bias\.k"):
        serve(engines, folder)


def test_the_engine_refuses_a_layer_that_it_does_not_build(engines, folder):
    (folder / INVENTORY).unlink()
    with config_of(folder) as config:
        config["num_hidden_layers"] = 2
    with pytest.raises(RefusedError, match=r"model\.layers\.2\..* is quantized, but vLLM"):
        serve(engines, folder)


@pytest.mark.full
def test_the_engine_refuses_a_layer_of_another_shape(engines, folder):
    (folder / INVENTORY).unlink()
    with config_of(folder) as config:
        config["intermediate_size"] = 240
    with pytest.raises(
        RefusedError, match="has 480 outputs and 192 inputs, but vLLM's layer has 240"
    ):
        serve(engines, folder)


def test_the_log_names_kernels_and_warns_of_another_dtype(engines, exported):
    serve(engines, exported, "float32")
    assert "Serving in float32 what Brevitas evaluated in bfloat16" in engines.log
    assert "down_proj (weights uint4 per 128, inputs float): cpu_decode" in engines.log


def test_the_engine_refuses_a_config_that_changes_no_shape(engines, folder):
    with config_of(folder) as config:
        config.update(num_attention_heads=6, num_key_value_heads=6, head_dim=32)
    with pytest.raises(RefusedError, match="head_dim = 32, but the weights were written with 16"):
        serve(engines, folder)


def test_verify_refuses_another_model_as_the_reference(exported):
    other = quantized_model("llama", torch.bfloat16, [SCHEMES["w8a8"]])
    with pytest.raises(RefusedError, match=r"differ in model\.layers\.1\."):
        verify(exported, reference=other)


@pytest.mark.full
def test_verify_with_the_live_model_sees_a_changed_weight(model, folder):
    with tensors_of(folder / "model.safetensors") as tensors:
        tensors[f"{DOWN}.weight_packed"][70] ^= 0x88
    report = verify(folder, reference=model, workloads=["short"])
    assert not report
    assert all(failure.startswith(DOWN) for failure in report.failures)
    assert "Reference: the live Brevitas model" in str(report)


def test_dummy_weights_are_served_with_a_dynamic_output_quantizer(engines, exported):
    assert serve(engines, exported, load_format="dummy")
