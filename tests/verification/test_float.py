"""`verify` on checkpoints that are not Brevitas': float ones, and those of other methods."""

import shutil

import pytest
import torch

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.lockstep.references.float_model import float_reference, only_layers_reached
from brevitas_vllm.verification import run
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.models import tiny_model
from tests.support.damage import config_of, tensors_of

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
V_PROJ = "model.layers.1.self_attn.v_proj"


def compared(engines, path, extension="brevitas_vllm.recorder.Recorder", tp=1):
    checkpoint = open_checkpoint(path)
    arguments = {"worker_extension_cls": extension, "kv_cache_memory_bytes": 1 << 28}
    reference = default_reference(checkpoint)
    return run_lockstep(engines, reference, Setup(checkpoint.folder, tp, engine_args=arguments))


@pytest.fixture
def copy(source, tmp_path):
    return shutil.copytree(source, tmp_path / "copy")


@pytest.mark.full
def test_a_model_from_the_hub_passes_at_every_layer(capsys):
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    assert main(["verify", SMOL, "--workload=short"]) == 0
    printed = capsys.readouterr().out
    assert "Reference: the float model in transformers (LlamaForCausalLM)" in printed
    # It has 30 blocks of seven linear layers and two norms, a last norm and a head.
    counts = (
        "61 norm, 211 linear, 30 rotary embedding, 30 attention, 60 residual sum, 30 activation"
    )
    assert counts in printed
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


@pytest.mark.full
def test_a_fault_in_that_model_is_named_by_its_layer(engines):
    report = compared(engines, SMOL, "tests.support.faults.FloatWeightChanged").report()
    assert {failure.partition(",")[0] for failure in report.failures} == {V_PROJ}
    assert ": output, " in report.failures[0]


def test_a_layer_that_the_engine_does_not_show_is_named(engines, source):
    report = compared(engines, source, "tests.support.faults.FloatLayerFused", tp=2).report()
    assert report.failures == []
    assert "did not show 2 of the 16 layers, such as model.layers.0.mlp.gate_proj" in str(report)


def test_requests_with_the_same_tokens_are_told_apart(engines, source, monkeypatch):
    requests = [Request([7] * 5), Request([7] * 5), Request([9, *[7] * 19])]
    monkeypatch.setattr(run, "random_requests", lambda *_: requests)
    outcome = compared(engines, source)
    assert outcome.report().passed
    assert outcome.uncompared == []


def test_a_layer_that_no_request_reaches_is_not_asked_for():
    model = tiny_model("llama", torch.float32, 1)
    model.connector = torch.nn.Linear(4, 4)
    reference = float_reference(model)
    reached = only_layers_reached(reference, Request([5, 6]))
    assert reference.layers.keys() - reached.layers.keys() == {"connector"}


def test_routing_that_cannot_be_compared_gets_a_note(engines, tmp_path, monkeypatch):
    tiny_model("mixtral", torch.float32).save_pretrained(tmp_path)
    # As for a type whose experts have another interface than the usual one in transformers.
    monkeypatch.setattr("brevitas_vllm.lockstep.references.runner.expert_blocks", lambda _: [])
    report = compared(engines, tmp_path).report()
    assert report.failures == []
    assert "The routing of 2 blocks could not be compared" in str(report)


def test_a_quantized_reference_is_refused_for_a_float_checkpoint(source, model):
    with pytest.raises(RefusedError, match="is a float checkpoint, but the reference is no float"):
        verify(source, reference=model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"compression_config": {"quant_method": "torchao"}}, "quantized with torchao"),
        ({"text_config": {"quantization_config": {"quant_method": "inc"}}}, "quantized with inc"),
        ({"quantization_config": {"bits": 4}}, "a method that config.json does not name"),
        ({"model_type": "of_its_own"}, "transformers has no model type 'of_its_own'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a decoder-only language"),
        ({"architectures": ["LlamaModel"]}, "not a decoder-only language"),
        ({"is_encoder_decoder": True}, "not a decoder-only language"),
        ({"dtype": "float64"}, "it is in float64"),
    ],
)
def test_what_has_no_reference_is_refused_by_name(copy, capsys, change, message):
    with config_of(copy) as config:
        config.update(change)
    assert main(["verify", str(copy)]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_tensor_is_refused_and_not_made_up(copy):
    with tensors_of(copy / "model.safetensors") as tensors:
        del tensors[f"{V_PROJ}.weight"]
    with pytest.raises(RefusedError, match=r"v_proj\.weight is missing"):
        verify(copy)


def test_a_brevitas_checkpoint_without_its_config_is_not_taken_for_a_float_one(folder):
    with config_of(folder) as config:
        del config["quantization_config"]
    with pytest.raises(RefusedError, match="has the quantized tensor"):
        verify(folder)


def test_a_name_that_is_neither_a_folder_nor_a_model_is_refused(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(RefusedError, match="There is no folder smoll, and no such model"):
        verify("smoll")
