"""A departure fails under its own name, and with `accept`, all the rest is still checked."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from brevitas_vllm import RefusedError, export, prepare, verify
from brevitas_vllm.cli import main
from brevitas_vllm.departures import DEPARTURES
from brevitas_vllm.methods.departures import CHANGES
from brevitas_vllm.models.departures import EDITS, FOLLOWED, differences
from brevitas_vllm_fixtures.brevitas_export import brevitas_export
from brevitas_vllm_fixtures.building import apply_format
from brevitas_vllm_fixtures.methods import CHECKPOINTS
from sweep.tiny import tiny_config
from sweep.weights import seeded_model
from tests.support.damage import config_of, tensors_of

pytestmark = pytest.mark.usefixtures("verify_on_shared_engines")
FP8, EXPERTS = CHECKPOINTS / "modelopt_fp8", "the experts of block 1"


def verified(folder, kernels=None, **options):
    arguments = {"kv_cache_memory_bytes": 1 << 26}
    if kernels:
        arguments["worker_extension_cls"] = f"tests.support.method_kernels.{kernels}"
    return verify(folder, workloads="short", engine_args=arguments, **options)


def departed(report):
    """By its name, where each failure is. They must all be departures."""
    assert all(each.is_departure for each in report.failed), report
    found = {}
    for each in report.failed:
        found.setdefault(*each.departures, {})[each.site] = each.distance.error
    return found


def inspected(folder, capsys):
    capsys.readouterr()
    assert main(["inspect", "--json", str(folder)]) == 0
    return json.loads(capsys.readouterr().out)["departures"]


def test_each_departure_can_be_followed():
    assert [*CHANGES, *EDITS] == list(DEPARTURES)


def test_the_manual_has_each_departure():
    page = (Path(__file__).parents[2] / "docs/methods.md").read_text().replace("`", "")
    for name, row in DEPARTURES.items():
        assert " ".join(f"| {name} | {row.what} | {row.avoid} |".split()) in page


def test_requantized_fp8_is_found_where_and_as_large_as_inspect_says(capsys):
    report, expected = verified(FP8), inspected(FP8, capsys)["fp8-requantized"]
    ((name, found),) = departed(report).items()
    assert name == "fp8-requantized"
    assert found == pytest.approx(expected, rel=0.3)
    assert "Pass --accept fp8-requantized" in report.failures[0]
    assert "To avoid it, quantize with a scale for each channel" in str(report)
    assert "ReferenceFp8 (11 layers), ReferenceFp8Experts (1 layers)" in str(report)


def test_accepting_one_departure_hides_neither_another_nor_a_fault():
    report = verified(
        CHECKPOINTS / "ct_fp8_tensor", "RequantizedAndWrong", accept="fp8-requantized"
    )
    fault, *_, departure = report.failed
    assert (fault.site, fault.is_departure) == ("model.layers.0.mlp.down_proj", False)
    assert (departure.site, *departure.departures) == (EXPERTS, "shared-input-scale")
    assert "Departure fp8-requantized, accepted" in str(report)


@pytest.mark.parametrize(
    ("name", "suffix", "others"),
    [
        ("modelopt_nvfp4", "weight_scale_2", []),
        ("ct_nvfp4", "weight_global_scale", ["shared-input-scale"]),
    ],
)
def test_nvfp4_with_a_global_scale_for_each_projection(name, suffix, others, tmp_path, capsys):
    """Today's tools give the parts of a fused layer one scale. Earlier ones did not."""
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / name)
    layers = "model.layers.1.mlp.experts.2.up_proj", "model.layers.0.self_attn.k_proj"
    with tensors_of(folder / "model.safetensors") as tensors:
        for layer in layers:
            tensors[f"{layer}.{suffix}"] /= 1.25
    expected = inspected(folder, capsys)["nvfp4-shared-scale"]
    assert expected.keys() == set(layers)
    found = departed(verified(folder, accept=others))
    assert found.keys() == {"nvfp4-shared-scale"}
    assert found["nvfp4-shared-scale"].keys() == {EXPERTS, layers[1]}
    assert found["nvfp4-shared-scale"][layers[1]] == pytest.approx(expected[layers[1]], rel=0.02)
    assert verified(folder, tp=2, accept=["nvfp4-shared-scale", *others])


def test_deepgemm_s_requantization_and_its_rule_are_named():
    report = verified(CHECKPOINTS / "fp8_block", "DeepGemm")
    assert departed(report) == {
        "ue8m0-requantized": {"model.layers.0.mlp.down_proj": pytest.approx(0.0265, rel=0.3)}
    }
    assert "the largest value / 448, rounded up to a power of two (1 sites)" in str(report)


def test_an_imitation_of_marlin_drops_the_activations_quantization():
    found = departed(verified(CHECKPOINTS / "quark_fp8_channel", "Marlin"))
    assert {name: len(sites) for name, sites in found.items()} == {"float-activations": 11}


def test_an_imitation_with_another_rule_passes_and_is_named():
    report = verified(CHECKPOINTS / "ct_mxfp4", "MxScaleRoundedDown")
    assert report.passed
    assert report.setting["Dynamic scales"].startswith("OCP's: the largest value / 4")
    assert report.setting["Dynamic scales"].endswith("(12 sites)")


@pytest.mark.parametrize(
    ("name", "kernels"), [("ct_w8a8", "FusesItsQuantizer"), ("gpt_oss_mxfp4", "PadsItsExperts")]
)
def test_what_only_a_gpu_s_kernels_ask_for_is_still_compared(name, kernels):
    report = verified(CHECKPOINTS / name, kernels)
    assert report.passed
    assert {EXPERTS, "the router of block 1"} <= {each.site for each in report.findings}


TYPES = {
    "cohere2": "wider-window",
    "apertus": "bfloat16-xielu",
    "minicpm3": "latent-epsilon",
    "bloom": "exact-gelu",
}


@pytest.mark.full(but=["cohere2"])
@pytest.mark.parametrize("model_type", TYPES)
def test_a_float_model_that_vllm_computes_otherwise(model_type, tmp_path):
    seeded_model(tiny_config(model_type)).save_pretrained(tmp_path)
    assert departed(verified(tmp_path, dtype="float32")).keys() == {TYPES[model_type]}
    assert verified(tmp_path, dtype="float32", accept=TYPES[model_type])


@pytest.mark.full(but=["cohere2"])
@pytest.mark.parametrize("model_type", TYPES)
def test_prepare_gives_brevitas_the_model_that_vllm_computes(model_type, tmp_path):
    original = seeded_model(tiny_config(model_type))
    window = getattr(original.config, "sliding_window", None)
    model = apply_format(prepare(prepare(original)), "w8a16")
    export(model, tmp_path)
    assert verified(tmp_path)
    with config_of(tmp_path) as config:
        assert config.get("sliding_window") == window
        # An earlier release wrote this checkpoint, from a model that it had not changed.
        assert config.pop(FOLLOWED) == [TYPES[model_type]]
    assert departed(verified(tmp_path, accept="config")).keys() == {TYPES[model_type]}


@pytest.mark.parametrize("model_type", TYPES)
def test_export_refuses_such_a_model_without_prepare(model_type, tmp_path):
    model = apply_format(seeded_model(tiny_config(model_type)), "w8a16")
    with pytest.raises(RefusedError, match=r"vLLM .* Call `brevitas_vllm\.prepare`"):
        export(model, tmp_path / "out")


@pytest.mark.parametrize("model_type", TYPES)
def test_a_prepared_model_that_was_saved_and_loaded_is_prepared_to_the_same(model_type, tmp_path):
    model, tokens = prepare(seeded_model(tiny_config(model_type))), torch.arange(8, 48)[None]
    model.save_pretrained(tmp_path)
    loaded = prepare(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert differences(loaded) == []
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def converted(model, folder):
    source = brevitas_export(apply_format(model, "w8a16"), folder / "export")
    return main(["convert", str(source), "-o", str(folder / "out")])


@pytest.mark.full(but=["apertus"])
@pytest.mark.parametrize("model_type", TYPES)
def test_convert_refuses_such_a_model_without_prepare(model_type, tmp_path, capsys):
    assert converted(seeded_model(tiny_config(model_type)), tmp_path) == 2
    assert f"{model_type}: vLLM {DEPARTURES[TYPES[model_type]].what}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.full(but=["cohere2"])
@pytest.mark.parametrize("model_type", TYPES)
def test_convert_takes_such_a_model_after_prepare(model_type, tmp_path):
    original = seeded_model(tiny_config(model_type))
    window = getattr(original.config, "sliding_window", None)
    assert converted(prepare(original), tmp_path) == 0
    with config_of(tmp_path / "out") as config:
        assert (config.get("sliding_window"), config[FOLLOWED]) == (window, [TYPES[model_type]])


@pytest.mark.full
def test_convert_takes_apertus_in_bfloat16_where_vllm_computes_the_same(tmp_path):
    assert converted(seeded_model(tiny_config("apertus")).bfloat16(), tmp_path) == 0
