"""From a failure to its op, to a file, and to that op again with no model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.lockstep.failure_file import load_failure
from brevitas_vllm.verification.replay import replay
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.models import tiny_model
from tests.support import FROZEN

BLOCK = "model.layers.0."
# The workload, the op that fails first, and the op in the file.
CASES = {
    "attention": ("long", f"{BLOCK}self_attn.attn", "attention"),
    "kernel": ("crowded", "model.layers.2.self_attn.q_proj", "linear"),
    "quantizer": ("short", f"{BLOCK}self_attn.q_proj", "linear"),
    "float_layer": ("short", f"{BLOCK}self_attn.q_proj", "linear"),
    "norm": ("short", f"{BLOCK}input_layernorm", "norm"),
    "activation": ("short", f"the activation before {BLOCK}mlp.down_proj", "activation"),
    "rotary": (
        "short",
        f"the rotary embedding before the queries of {BLOCK}self_attn.attn",
        "rotary embedding",
    ),
    "all_reduce": ("short", "all-reduce 1 after the embedding", "all-reduce"),
}
# Only a slope or the small inputs show these.
SMALL_CASES = {
    "norm_gain": CASES["norm"],
    "norm_epsilon": CASES["norm"],
    "attention_scale": ("short", *CASES["attention"][1:]),
}


def planted(fault):
    return {"worker_extension_cls": f"tests.support.op_faults.{fault}"}


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """vLLM runs a llama on transformers' own rotary embedding, which is no op of vLLM's."""
    folder = tmp_path_factory.mktemp("mistral")
    tiny_model("mistral", torch.float32).save_pretrained(folder)
    return folder


@pytest.mark.full(but=["attention*", "kernel", "quantizer", "norm*"])
@pytest.mark.parametrize("fault", CASES | SMALL_CASES)
def test_a_failure_names_its_op_and_replays(engines, exported, mistral, tmp_path, fault):
    workload, place, op = (CASES | SMALL_CASES)[fault]
    folder = mistral if fault in ("float_layer", "rotary") else exported
    tp = 1 + (fault == "all_reduce")
    arguments = planted(fault) | {"max_model_len": 128, "max_num_seqs": 8}
    setup = Setup(folder, tp, workloads=[workload], engine_args=arguments, failures=tmp_path)
    outcome = run_lockstep(engines, default_reference(open_checkpoint(folder)), setup)
    first = next(finding for finding in outcome.findings if not finding.ok)
    (file,) = tmp_path.iterdir()
    assert (first.place, load_failure(file).op) == (place, op)
    assert str(file) in str(first)
    assert file.stat().st_size < 1 << 18

    assert "\nREPRODUCED" in str(replay(engines, file, planted(fault)))
    assert "\nNOT REPRODUCED" in str(replay(engines, file, {}))


@pytest.mark.parametrize("fault", CASES | SMALL_CASES)
def test_a_file_of_format_1_still_replays(engines, fault):
    file = FROZEN / f"1-failures/{fault}.safetensors"
    op = load_failure(file)
    assert not op.compare(op.engine_output).ok
    assert not op.compare(torch.full_like(op.expected_output, torch.nan)).ok
    assert not replay(engines, file, {}).is_reproduced


@pytest.mark.usefixtures("verify_on_shared_engines")
@pytest.mark.full
def test_a_failure_that_needs_the_model_replays_its_workload(engines, source, tmp_path):
    fault = {"worker_extension_cls": "tests.support.faults.RowsInAnotherOrder"}
    assert not verify(source, workloads=["short"], engine_args=fault, report=tmp_path)
    (file,) = (tmp_path / "failures").iterdir()
    with pytest.raises(RefusedError, match="Name it with --checkpoint"):
        replay(engines, file, {})
    with pytest.raises(RefusedError, match="had 0 adapters"):
        replay(engines, file, {}, str(source), ["adapter"])
    assert replay(engines, file, fault, str(source)).is_reproduced
    for each in file, FROZEN / "1-failures/workload.safetensors":
        assert not replay(engines, each, {}, str(source)).is_reproduced


@pytest.mark.parametrize(
    ("edit", "place"),
    [({"rms_norm_eps": 0.01}, "input_layernorm"), ({"sliding_window": 3}, "self_attn.attn")],
)
def test_a_wrong_setting_is_not_saved_with_its_op(engines, mistral, tmp_path, edit, place):
    """The op would get that setting again, and so fail even after vLLM's model was fixed."""
    setup = Setup(mistral, engine_args={"hf_overrides": edit}, failures=tmp_path)
    run_lockstep(engines, default_reference(open_checkpoint(mistral)), setup)
    (op,) = map(load_failure, tmp_path.iterdir())
    assert (op.op, op.settings["place"]) == ("workload", BLOCK + place)


@pytest.mark.full
def test_the_command_exits_with_1_while_the_fault_is_there(capsys):
    fault = "--engine-arg=worker_extension_cls=tests.support.op_faults.attention"
    assert main(["replay", str(FROZEN / "1-failures/attention.safetensors"), fault]) == 1
    assert "\nREPRODUCED" in capsys.readouterr().out


def with_fields(file, **changes):
    with safe_open(file, "pt") as opened:
        ((key, text),) = opened.metadata().items()
    save_file(load_file(file), file, {key: json.dumps(json.loads(text) | changes)})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "No such file"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "Cannot read"),
        (lambda file: save_file(load_file(file), file), "is not a file that `verify`"),
        (lambda file: with_fields(file, format_version=2), "is 2. Upgrade"),
        (lambda file: with_fields(file, op="convolution"), "unknown op 'convolution'"),
        (lambda file: with_fields(file, settings={}), "it lacks"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, capsys, damage, cause):
    file = Path(shutil.copy(FROZEN / "1-failures/norm.safetensors", tmp_path))
    damage(file)
    assert main(["replay", str(file)]) == 2
    assert cause in capsys.readouterr().err
