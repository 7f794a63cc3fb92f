"""Tests of the suite itself: a fault in a live engine must fail, at the layer that has it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from brevitas_vllm.capture.reference import live_reference
from brevitas_vllm.format.reader import Checkpoint
from brevitas_vllm.verification import run_lockstep

ROOT = Path(__file__).parents[1]
BLOCK = "model.layers."


def failures(engines, model, folder, fault=None):
    arguments = {"kv_cache_memory_bytes": 1 << 26}
    if fault:
        arguments["worker_extension_cls"] = f"tests.faults.{fault}"
    reference = live_reference(model, Checkpoint(folder))
    outcome = run_lockstep(engines, folder, reference, tp=2, engine_args=arguments)
    assert outcome.findings
    return [finding for finding in outcome.findings if not finding.ok]


def test_a_sound_engine_passes(engines, model, exported):
    assert failures(engines, model, exported) == []


@pytest.mark.parametrize(
    ("fault", "layers", "stage"),
    [
        ("PerShardScale", ["0.mlp.down_proj"], "codes"),
        ("BiasOnBothRanks", ["0.self_attn.o_proj"], "output"),
        ("ScalesOfKForV", ["0.self_attn.v_proj"], "output"),
        ("QuantizedInFloat32", ["0.mlp.gate_proj", "0.mlp.up_proj"], "codes"),
        ("RotationScaledPerShard", ["3.mlp.down_proj"], "transform"),
        ("MultiplierOfQForK", ["3.self_attn.k_proj"], "transform"),
        ("OutputScalePerShard", ["3.mlp.up_proj"], "result"),
        ("LayerBypassed", ["0.mlp.down_proj"], "call"),
    ],
)
def test_a_fault_in_a_layer_fails_there_and_nowhere_else(
    engines, model, exported, fault, layers, stage
):
    found = failures(engines, model, exported, fault)
    assert {finding.layer for finding in found} == {BLOCK + layer for layer in layers}
    assert found[0].stage == stage


@pytest.mark.parametrize(("fault", "ranks"), [("NoAllReduce", {0, 1}), ("WrongNormOnOneRank", {1})])
def test_a_fault_between_layers_fails_at_the_next_input(engines, model, exported, fault, ranks):
    found = failures(engines, model, exported, fault)
    assert (found[0].layer, found[0].stage) == (BLOCK + "0.mlp.gate_proj", "input")
    assert {finding.ranks[0] for finding in found if finding.layer == found[0].layer} == ranks


def suite(*arguments):
    command = [sys.executable, "-m", "pytest", "conformance", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)


def test_a_failure_says_where_and_how_to_repeat_it():
    test = "test_handler[llama-fp32-tp2-group_int_weight]"
    fault = '--engine-arg=worker_extension_cls="tests.faults.BiasOnBothRanks"'
    run = suite("-k", test, "--seed=3", fault)
    assert run.returncode == 1
    place = r"model\.layers\.0\.self_attn\.o_proj, rank 0\+1, step 0"
    assert re.search(place + r": output, worst case: error [\d.]+, bound [\d.e-]+", run.stdout)
    assert re.search(r"group_int_weight +FAIL", run.stdout)
    repeat = re.search(r"^nox -s conformance -- (.*)$", run.stdout, re.MULTILINE)
    assert shlex.split(repeat[1]) == ["-k", test, "--seed=3", fault]


def test_a_run_that_collects_nothing_fails():
    assert suite("-k", "no_such_case").returncode != 0


def skip_engine_cases(items):
    for item in items:
        if "case" in item.fixturenames:
            item.add_marker(pytest.mark.skip("as on a platform that can run none"))


# Makes this module the pytest plugin for the next test.
pytest_collection_modifyitems = skip_engine_cases


def test_a_run_that_skips_every_engine_case_fails():
    run = suite("-p", "tests.test_faults", "-k", "test_control or test_a_new_release")
    assert "1 passed" in run.stdout
    assert "this run proves nothing" in run.stdout
    assert run.returncode == 1
