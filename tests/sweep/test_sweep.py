from importlib import import_module
from pathlib import Path

import pytest
import torch

import brevitas_vllm
from brevitas_vllm.errors import EngineError, RefusedError
from brevitas_vllm.utils.text import aligned
from sweep.__main__ import PAGE, RESULTS, make_parser
from sweep.failures import Failure, classify, failure_of
from sweep.page import page
from sweep.results import Outcome, PresetRun, Result, Results, load, pending, resumed, save, worst
from sweep.tiny import VOCABULARY, tiny_config
from sweep.trial import check_builds, run_trial
from sweep.weights import seeded_model
from sweep.workers import run_all

OURS = Path(brevitas_vllm.__file__).parent


@pytest.mark.parametrize("model_type", ["gpt2", "deepseek_v3", "gpt_oss", "granitemoehybrid"])
def test_a_tiny_model_runs_and_has_no_even_tensor(model_type, tmp_path):
    check_builds(model_type, tmp_path)
    model, again = (seeded_model(tiny_config(model_type)) for _ in range(2))
    assert model.num_parameters() < 3e6
    for name, tensor in model.state_dict().items():
        assert tensor.std() > 0, name
        assert torch.equal(tensor, again.state_dict()[name]), name


def test_shrinking_keeps_what_makes_a_type_special():
    deepseek = tiny_config("deepseek_v3")
    assert deepseek.kv_lora_rank + deepseek.qk_rope_head_dim == 320
    assert 0 < deepseek.first_k_dense_replace < deepseek.num_hidden_layers
    assert 1 < deepseek.topk_group < deepseek.n_group < deepseek.n_routed_experts
    assert tiny_config("qwen3_moe").num_experts == 4
    assert tiny_config("lfm2").layer_types == ["conv", "full_attention"]
    gemma = tiny_config("gemma3")
    assert set(gemma.text_config.layer_types) == {"sliding_attention", "full_attention"}
    assert gemma.text_config.sliding_window == 16
    assert gemma.boi_token_index < gemma.eoi_token_index < gemma.image_token_index < VOCABULARY


@pytest.mark.parametrize(
    ("quantized", "control", "outcome", "cause"),
    [
        (None, "not run", Outcome.PASSED, ""),
        ("refusal", "not run", Outcome.REFUSED, "quantized"),
        ("our exception", "not run", Outcome.CRASHED, "quantized"),
        ("other exception", None, Outcome.CRASHED, "quantized"),
        ("findings", "not run", Outcome.WRONG, "quantized"),
        ("other exception", "refusal", Outcome.CRASHED, "quantized"),
        ("other exception", "other exception", Outcome.FAILS_IN_FLOAT, "float"),
        ("other exception", "our exception", Outcome.CRASHED, "In the float control: float"),
    ],
)
def test_only_a_float_failure_that_is_not_ours_is_an_excuse(quantized, control, outcome, cause):
    def run_control():
        assert control != "not run"
        return control and Failure(control, "float")

    assert classify(quantized and Failure(quantized, "quantized"), run_control) == (outcome, cause)


def test_a_type_has_its_worst_outcome():
    runs = [PresetRun("w8a8", 1, each) for each in (Outcome.CRASHED, Outcome.REFUSED)]
    assert worst(runs) == worst(runs[::-1]) == runs[0]


def test_an_exception_belongs_to_its_innermost_frame():
    with pytest.raises(ValueError, match="zip") as ours:
        aligned([["a"], ["b", "c"]])
    with pytest.raises(RuntimeError) as other:
        torch.nn.Linear(2, 2)(torch.ones(3))
    assert failure_of(ours.value).kind == "our exception"
    assert failure_of(other.value).kind == "other exception"


@pytest.mark.parametrize(
    ("caller", "kind"), [(OURS, "our exception"), ("/env/vllm", "other exception")]
)
def test_an_engines_exception_in_torch_belongs_to_its_caller(caller, kind):
    said = "KeyError: 1 (in call, _ops.py:7)"
    log = f"""Traceback (most recent call last):
        (Worker) ERROR File "{OURS}/engines/failures.py", line 3, in call
        (Worker) ERROR File "{caller}/linear.py", line 5, in forward
        (Worker) ERROR File "/env/torch/_ops.py", line 7, in call"""
    error = EngineError(f"The engine failed:\n{said}\nThe end of its log:\nmore")
    assert failure_of(error, log) == Failure(kind, said)


def test_an_engines_exception_is_placed_without_a_log_too():
    line = aligned.__code__.co_firstlineno + 1
    for at, kind in (line, "our exception"), (line + 1000, "other exception"):
        assert failure_of(EngineError(f"KeyError: 1 (in aligned, text.py:{at})")).kind == kind


def test_a_cause_is_one_line_without_this_machines_folders():
    error = RefusedError("'/tmp/tmp_a1/w8a8' has\n no gate/up in /env/lib/a.py.")
    assert failure_of(error) == Failure("refusal", "'w8a8' has no gate/up in a.py.")


def test_a_sweep_resumes_only_under_the_same_setting(tmp_path):
    file, setting, types = tmp_path / "results.json", {"vllm": "1"}, ["a", "b", "c"]
    assert pending(resumed(file, setting, types), types, again=False) == types
    save(Results(setting, {"a": Result(Outcome.PASSED), "b": Result(Outcome.REFUSED)}), file)
    assert pending(resumed(file, setting, types), types, again=False) == ["c"]
    assert pending(resumed(file, setting, types), types, again=True) == ["b", "c"]
    assert pending(resumed(file, {"vllm": "2"}, types), types, again=False) == types


# It has a module of its own, because this one would make each worker import torch.
WORKER = """
import contextlib, os
from sweep.results import Outcome, Result

def serve(pipe):
    with contextlib.suppress(EOFError):
        while (name := pipe.recv()) != "b":
            pipe.send(Result(Outcome.PASSED, name))
        os._exit(3)
"""


def test_a_worker_that_dies_costs_only_its_own_type(tmp_path, monkeypatch):
    (tmp_path / "stand_in_worker.py").write_text(WORKER, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    results = dict(run_all(["a", "b", "c"], 1, import_module("stand_in_worker").serve))
    assert results == {
        "a": Result(Outcome.PASSED, "a"),
        "b": Result(Outcome.CRASHED, "The worker died (exit code 3)."),
        "c": Result(Outcome.PASSED, "c"),
    }


def test_the_page_is_that_of_the_results():
    assert PAGE.read_text(encoding="utf-8") == page(load(RESULTS))


def test_the_page_has_every_option():
    options = {each for action in make_parser()._actions for each in action.option_strings}
    text = page(Results({}))
    assert [each for each in options - {"-h", "--help"} if f"`{each}" not in text] == []


def test_a_cause_stays_text_on_the_page():
    result = Result(Outcome.REFUSED, "a | `b`\n<i>[c](d)")
    row = page(Results({}, {"x": result})).splitlines()[-1]
    assert row.endswith(r"| `` a \| `b` <i>[c] (d) `` |")


@pytest.mark.full
def test_a_recurrent_layer_that_names_its_own_back_end_passes(engines, tmp_path):
    assert run_trial(engines, "olmo_hybrid", tmp_path / "log").outcome == Outcome.PASSED
