"""Saving and comparing benchmarks, on timings made up here: no test depends on a clock."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import conftest, history, machine
from benchmarks.history import HistoryError, Run, Timing
from benchmarks.options import HISTORY
from benchmarks.plot import plot
from benchmarks.tuning import candidates, fastest
from brevitas_vllm.kernels.gpu.tiles import Tile
from tests.support import ROOT

CASE = "kernel[w8a8-o-cpu_w8a8-1]"
VERSIONS = {"brevitas-vllm": "0.1.0", "vllm": "0.35.0", "torch": "2.14.0", "triton": None}


def timing(slower=1.0, load=1.0, noise=0.05, rounds=9, seed=0):
    draw = random.Random(seed)
    own, floats = (
        [load * s * draw.uniform(1, 1 + noise) for _ in range(rounds)] for s in (slower, 3)
    )
    return Timing(own, floats, "bf16", ours=True, target=2.5)


def run(hardware="zen", date="2026-01-01T00:00:00Z", **timings):
    return Run(hardware, VERSIONS, date, {CASE: timing(**timings)})


@pytest.mark.parametrize(
    ("change", "regressed"),
    [
        ({"slower": 1.3}, True),
        ({"slower": 1.3, "rounds": 5}, True),
        ({"slower": 1.1, "noise": 0.001}, False),  # significant, but small
        ({"slower": 1.3, "rounds": 1}, False),  # large, but not significant
        ({"load": 2}, False),  # the float layer is as much slower
        ({"slower": 0.5}, False),
    ],
    ids=str,
)
def test_a_regression_is_large_and_significant(change, regressed):
    assert bool(history.regressions(run(rounds=5), run(seed=1, **change), set())) == regressed


def test_one_disturbed_round_in_the_baseline_hides_nothing():
    before = replace(timing(rounds=5), seconds=[1, 1, 1, 1, 2.2])
    assert history.has_regressed(before, timing(slower=1.3, rounds=15))


def test_a_missing_case_is_a_regression_unless_it_was_deselected():
    nothing = replace(run(), timings={})
    assert history.regressions(run(), nothing, set()) == [f"{CASE} has gone missing"]
    assert history.regressions(run(), nothing, {CASE}) == []
    assert history.regressions(nothing, run(), set()) == []


def test_the_baseline_is_the_latest_run_on_the_same_hardware(tmp_path):
    latest = run(date="2026-03-01T00:00:00Z")
    other = run("h100", "2026-04-01T00:00:00Z").save(tmp_path)
    for each in (latest, run(slower=2)):
        each.save(tmp_path)
    assert history.baseline("zen", tmp_path) == latest
    with pytest.raises(HistoryError, match="from h100, and this is zen"):
        history.baseline("zen", tmp_path, other)
    with pytest.raises(HistoryError, match="No run on this hardware, xeon"):
        history.baseline("xeon", tmp_path)
    with pytest.raises(FileExistsError):
        latest.save(tmp_path)


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 2}', '{"format_version": 1}'])
def test_a_file_that_is_no_run_is_named(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(HistoryError, match=r"run\.json as a saved run"):
        history.load(tmp_path / "run.json")


def test_the_committed_history_opens_and_is_drawn(tmp_path):
    folders = list(HISTORY.iterdir())
    assert folders
    for folder in folders:
        runs = history.runs_on(folder.name, HISTORY)
        assert {each.hardware for each in runs} == {folder.name}
        assert "/" not in json.dumps([vars(each) for each in runs], default=vars)
        plot([*runs, runs[-1]], tmp_path / "plot.svg")
        words = "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
        assert all(word in words for word in ("w8a8", "mxfp4", "float", "Engine, decode"))


def test_compare_fails_on_a_missing_case(tmp_path):
    replace(run(machine.hardware()), timings={"kernel[gone]": timing()}).save(tmp_path)
    options = "--compare", "--save", f"--history={tmp_path}", "-k", "kernel and w4a16-o and not 6]"
    # As on a machine that has only torch.
    absent = "brevitas", "vllm", "transformers", "pydantic", "safetensors", "matplotlib"
    code = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main())"
    )
    command = [sys.executable, "-c", code, "benchmarks", "-p", "no:cacheprovider", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
    assert "REGRESSION: kernel[gone] has gone missing" in done.stdout
    assert done.returncode == 1
    assert len(list(tmp_path.rglob("*.json"))) == 1


@pytest.mark.parametrize(
    ("slower", "deselected", "status", "saved"),
    [
        (1.0, set(), pytest.ExitCode.OK, True),
        (1.3, set(), pytest.ExitCode.OK, False),
        (1.0, {"kernel[other]"}, pytest.ExitCode.OK, False),
        (1.0, set(), pytest.ExitCode.TESTS_FAILED, False),
    ],
    ids=["passed", "regressed", "partial", "failed"],
)
def test_only_a_whole_run_that_passed_is_saved(tmp_path, slower, deselected, status, saved):
    # A real run of every benchmark takes minutes, so this calls the hook that ends one.
    state = conftest._Session(run(seed=1, slower=slower), run(), deselected)
    option = SimpleNamespace(save=True, history=tmp_path, collectonly=False)
    config = SimpleNamespace(stash={conftest._SESSION: state}, option=option, args=[ROOT])
    conftest.pytest_sessionfinish(SimpleNamespace(config=config, exitstatus=status))
    assert history.runs_on("zen", tmp_path) == ([state.run] if saved else [])


def test_tuning_keeps_the_tile_in_use_unless_another_is_clearly_faster():
    current, other, third = list(candidates("decode", 0, Tile(16, 64, 256, 4, 4, 1)))[:3]
    assert fastest({current: [1, 100], other: [0.99, 99]}, current) == current
    assert fastest({current: [1, 100], other: [0.5, 110], third: [1, 80]}, current) == other
    assert fastest({other: [5, 500]}, current) == other
