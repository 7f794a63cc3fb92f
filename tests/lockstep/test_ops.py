"""A fault far below one rounding fails at its own op, and nowhere else."""

import json
import re
from dataclasses import replace

import pytest
import torch

from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.lockstep.compare import lockstep
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.lockstep.recordings.sampling import RowSampling
from brevitas_vllm.lockstep.reference_run import run_reference
from brevitas_vllm.lockstep.references.float_model import float_reference
from brevitas_vllm.lockstep.sensitivity import smallest_gains
from brevitas_vllm.verification import run
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_conformance.engine_cache import save_float_model
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.models import tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NORMS = {name: [name] for name in ("input_layernorm", "post_attention_layernorm")}
LAYERS = {
    "self_attn.qkv_proj": [f"self_attn.{part}_proj" for part in "qkv"],
    "self_attn.o_proj": ["self_attn.o_proj"],
    "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down_proj": ["mlp.down_proj"],
}
ACTIVATION = {"mlp.act_fn": ["the activation before mlp.down_proj"]}
# The kind and the size of the fault, and for each of vLLM's modules that gets it, what must fail.
FAULTS = {
    "norm": ("gain", 1.003, NORMS),
    "activation": ("gain", 1.003, ACTIVATION),
    "linear": ("gain", 1.003, LAYERS),
    "loss": ("gain", 0.997, NORMS | ACTIVATION | LAYERS),
    "scale": ("scale", 1.01, {"self_attn.attn": ["self_attn.attn"]}),
    "epsilon": ("epsilon", 10, NORMS),
}


def in_block(block, place):
    return re.sub(r"(\S+)$", rf"model.layers.{block}.\1", place)


def with_faults(engines, folder, faults, workload="short", dtype=torch.bfloat16, tp=1):
    arguments = {"worker_extension_cls": "tests.support.faults.SmallFaults"}
    checkpoint, environment = open_checkpoint(folder), {"FAULTS": json.dumps(faults)}
    setup = Setup(checkpoint.folder, tp, 0, [workload], arguments, environment)
    return run_lockstep(engines, default_reference(checkpoint, dtype), setup)


def failed(outcome):
    return {finding.place for finding in outcome.findings if not finding.ok}


def check_fault(engines, folder, fault, blocks):
    kind, size, modules = FAULTS[fault]
    planted = [(kind, in_block(block, path), size) for block in blocks for path in modules]
    places = {in_block(block, x) for block in blocks for own in modules.values() for x in own}
    assert failed(with_faults(engines, folder, planted)) == places


@pytest.fixture(scope="module")
def trained(tmp_path_factory, request):
    if request.param == "float":
        return SMOL
    folder = tmp_path_factory.mktemp("trained") / request.param
    assert main(["quantize", SMOL, f"--scheme={request.param}", "-o", str(folder)]) == 0
    return folder


@pytest.mark.full(but=["float-loss", "float-scale"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("trained", ["float", "w4a16"], indirect=True)
def test_a_small_fault_in_a_trained_model_fails_at_its_op(engines, trained, fault):
    check_fault(engines, trained, fault, (0, 15, 29))


@pytest.mark.parametrize("fault", ["norm", "activation", "linear", "epsilon"])
def test_a_small_fault_in_a_tiny_model_fails_at_its_op(engines, source, fault):
    check_fault(engines, source, fault, (1,))


def test_a_back_end_that_rounds_toward_zero_is_named(engines, source):
    outcome = with_faults(engines, source, [("toward zero", "model.norm", None)])
    assert failed(outcome) == {"model.norm"}
    assert "A back end that rounds toward zero" in outcome.report().failures[0]


def test_the_stated_sensitivity_is_that_to_a_real_fault(engines, source):
    """In float32 a planted gain is not rounded away, so it can be as small as the verdict says."""
    places = {
        in_block(1, path): in_block(1, own[0])
        for path, own in (NORMS | ACTIVATION | {"mlp.down_proj": ["mlp.down_proj"]}).items()
    }

    def outcome(faults):
        return with_faults(engines, source, faults, dtype=torch.float32)

    sound = outcome([])
    gains = smallest_gains(sound.findings)
    assert f"a gain of {100 * max(gains.values()):.2g}% would have failed" in str(sound.report())
    for factor, expected in (1.2, set(places.values())), (0.5, set()):
        faults = [("gain", path, 1 + factor * gains[place]) for path, place in places.items()]
        assert failed(outcome(faults)) == expected


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(run, "is_large", lambda _: True)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("checkpoint", ["source", "exported"])
def test_a_fault_in_one_row_that_was_not_kept_is_found(engines, request, checkpoint):
    places = {in_block(1, x): in_block(1, x) for x in ("input_layernorm", "self_attn.o_proj")}
    places |= {in_block(1, "mlp.gate_up_proj"): in_block(1, "mlp.up_proj")}
    # These two modules only pass a value on, so their faults are in the wiring.
    places |= {in_block(0, "mlp.act_fn"): in_block(0, "mlp.down_proj")}
    places |= {in_block(0, "self_attn"): in_block(0, "post_attention_layernorm")}
    faults = [("row", path, 1.5) for path in places]
    outcome = with_faults(engines, request.getfixturevalue(checkpoint), faults, "crowded")
    assert not outcome.runs["crowded"].is_kept[777]
    assert failed(outcome) == {*places.values(), in_block(1, "mlp.gate_proj")}


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    ("fault", "path", "kind"),
    [("all-reduce", "", "all-reduce"), ("row", in_block(0, "mlp.act_fn.act"), "activation")],
)
def test_so_is_one_in_an_op_that_all_blocks_share(engines, exported, fault, path, kind):
    outcome = with_faults(engines, exported, [(fault, path, 1.5)], "crowded", tp=2)
    first = next(finding for finding in outcome.findings if not finding.ok)
    assert (first.kind, first.stage) == (kind, "output")


def test_outputs_that_no_rank_has_are_not_taken_for_rows_that_were_not_kept():
    """A loader has given both ranks the first half of a layer."""
    reference, cpu = float_reference(tiny_model("llama", torch.float32)), torch.device("cpu")
    recorded = run_reference(reference, Request(list(range(3, 11))), cpu)
    calls, name = recorded.recordings[0].steps[0].calls, in_block(0, "mlp.up_proj")
    half = torch.arange(calls[name].output.shape[1] // 2)
    calls[name] = replace(calls[name], output=calls[name].output[:, half], out_indices=half)
    recorded = replace(recorded, recordings=recorded.recordings * 2, sampling=RowSampling(0))
    failures = {each.place for each in lockstep(reference, recorded, cpu) if not each.ok}
    assert failures == {in_block(0, "the activation before mlp.down_proj")}


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.full(but=["mixtral", "deepseek_v2", "nemotron_h"])
@pytest.mark.parametrize("name", MODEL_TYPES)
def test_the_kept_rows_reach_every_op(engines, tmp_path, monkeypatch, name):
    """An op that needed a row which was not kept would silently go uncompared."""
    model, folder = tiny_model(name, torch.bfloat16), tmp_path / "model"
    reference = float_reference(
        model, save_float_model(model, folder, MODEL_TYPES[name].saves_itself)
    )
    setup = Setup(folder, environment=dict(MODEL_TYPES[name].environment))
    sampled = run_lockstep(engines, reference, setup)
    monkeypatch.setattr(run, "is_large", lambda _: False)
    whole = run_lockstep(engines, reference, setup)
    assert failed(sampled) == failed(whole) == set()
    assert {each.place for each in sampled.findings} >= {each.place for each in whole.findings}
