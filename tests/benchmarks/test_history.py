"""Saving and comparing benchmarks, on timings made up here: no test depends on a clock."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import conftest, history, machine, tables
from benchmarks.changes import changes, is_slower
from benchmarks.history import Failure, HistoryError, Run, Subject, Timing
from benchmarks.options import HISTORY
from benchmarks.plot import plot
from tests.benchmarks.running import ENGINES, pytest_without
from tests.support import FROZEN, ROOT

CASE = "kernel[w8a8-o-cpu_w8a8-1]"
SUBJECT = Subject("kernel", "w8a8", "o", 1, kernel="cpu_w8a8", chosen=True)
FROZEN_RUN = FROZEN / "2-benchmarks/run.json"
VERSIONS = {"brevitas-vllm": "0.1.0", "vllm": "0.35.0", "torch": "2.14.0", "triton": None}


def timing(slower=1.0, load=1.0, noise=0.05, rounds=9, seed=0, **subject):
    draw = random.Random(seed)
    own, floats = (
        [load * s * draw.uniform(1, 1 + noise) for _ in range(rounds)] for s in (slower, 3)
    )
    return Timing(replace(SUBJECT, **subject), own, floats, "bf16", ours=True, target=2.5)


def lines(before, after, deselected=()):
    return list(map(str, changes(before, after, deselected)))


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
    assert bool(lines(run(rounds=5), run(seed=1, **change))) == regressed


def test_one_disturbed_round_in_the_baseline_hides_nothing():
    before = replace(timing(rounds=5), seconds=[1, 1, 1, 1, 2.2])
    assert is_slower(before, timing(slower=1.3, rounds=15))


def test_a_missing_case_is_a_regression_unless_it_was_deselected():
    nothing = replace(run(), timings={})
    assert lines(run(), nothing) == [f"REGRESSION: {CASE} has gone missing"]
    assert lines(run(), nothing, {CASE}) == []
    assert lines(nothing, run()) == []


def test_a_kernel_that_has_become_wrong_has_gone():
    after = replace(run(), timings={}, failures={CASE: Failure(SUBJECT, "wrong", 7.0)})
    assert lines(run(), after) == [f"REGRESSION: {CASE} has gone; its verdict is now: wrong"]
    assert lines(after, after) == lines(after, run()) == []


@pytest.mark.parametrize(("chosen", "start"), [(True, "REGRESSION"), (False, "Note")])
def test_anothers_slower_kernel_is_shown_and_fails_if_it_is_chosen(chosen, start):
    before, after = (
        replace(run(), timings={CASE: replace(timing(slower, chosen=chosen), ours=False)})
        for slower in (1, 2)
    )
    (line,) = lines(before, after)
    assert line.startswith(f"{start}: {CASE} takes 2.00 times as long")


def test_a_kernel_that_is_no_longer_chosen_is_shown_with_its_successor():
    timings = {
        "another batch": timing(kernel="cpu_decode", tokens=16),
        CASE: timing(chosen=False),
        "its rival": timing(kind="other", kernel="Marlin"),
    }
    after, start = replace(run(), timings=timings), f"REGRESSION: {CASE} no longer chooses cpu_w8a8"
    assert lines(run(), after) == [f"{start}, but Marlin"]
    # The cases of experts and the like have no kernel in their names.
    assert lines(run(), run(kernel="portable")) == [f"{start}, but portable"]
    assert lines(run(chosen=False), run()) == lines(run(chosen=None), after) == []


def test_the_table_has_a_row_for_each_kernel_of_a_format():
    slow = replace(timing(5, kernel="slow"), error_share=0.25, bandwidth_share=0.4)
    fast = replace(timing(kernel="fast", chosen=False), departure="float-activations")
    failed = replace(SUBJECT, chosen=False)
    failures = {
        "a": Failure(replace(failed, kernel="off"), "wrong", 12.0, "its rms error"),
        "b": Failure(replace(failed, kernel="absent"), "cannot run", None, "it needs\nsm_100"),
    }
    timings = {"c": slow, "d": fast, "e": timing(shape="up"), "f": timing(chosen=None)}
    _, *rows, _ = (" ".join(x.split()) for x in tables.kernels(Run("", {}, "", timings, failures)))
    assert rows[0].startswith("w8a8 1 fast ")
    assert rows[0].endswith("with float-activations")
    assert rows[1].startswith("w8a8 1 * slow 0.25 ")
    assert rows[1].endswith("40% of bandwidth")
    assert rows[2:] == [
        "w8a8 1 off 12.00 WRONG its rms error",
        "w8a8 1 absent CANNOT RUN it needs sm_100",
    ]


def test_the_cost_of_batch_invariance_is_given_against_the_same_layer():
    timings = {"a": timing(3, tokens=16), CASE: timing(), "b": timing(2, kind="invariant")}
    timings["b"] = replace(timings["b"], subject=replace(timings["b"].subject, chosen=None))
    *_, line = tables.speeds(replace(run(), timings=timings))
    assert line.endswith("2.00 times as long as by default")


def test_a_record_grows_by_each_result_and_keeps_no_reason(tmp_path):
    file, failure = tmp_path / "new/run.json", Failure(SUBJECT, "cannot run", None, "in /home/me")
    history.add_to(file, replace(run(), timings={CASE: timing(), "kept": timing()}))
    history.add_to(file, replace(run(), timings={}, failures={CASE: failure}))
    assert history.load(file) == replace(
        run(), timings={"kept": timing()}, failures={CASE: failure}
    )
    assert "home" not in file.read_text()
    with pytest.raises(HistoryError, match="from other hardware or versions"):
        history.add_to(file, run("h100"))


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


@pytest.mark.parametrize("text", ["", "[]", *(f'{{"format_version": {n}}}' for n in (1, 2, 3))])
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


def test_a_run_of_format_1_loads_whole_and_compares(tmp_path):
    saved = {file: json.loads(file.read_bytes()) for file in HISTORY.glob("*/*.json")}
    old = {file: own for file, own in saved.items() if own["format_version"] == 1}
    assert len(old) == 3
    for file, own in old.items():
        before = history.load(file)
        kept = json.loads(before.to_json())
        assert all(kept[key] == own[key] for key in ("hardware", "versions", "date"))
        assert all(t.items() <= kept["timings"][case].items() for case, t in own["timings"].items())
        assert history.load(before.save(tmp_path)) == before
        assert before.timings[CASE].subject == SUBJECT
        assert before.timings["kernel[w8a8-o-cpu_decode-16]"].subject.chosen is False
        assert before.timings["decode[fp8]"].subject == Subject("decode", "fp8")
        after = replace(before, timings=before.timings | {CASE: timing(100, chosen=False)})
        del after.timings["decode[fp8]"]
        found = {(change.case, change.kind) for change in changes(before, after, ())}
        assert found == {(CASE, "slower"), (CASE, "no longer chosen"), ("decode[fp8]", "gone")}


def test_the_frozen_run_loads_whole_and_each_of_its_kinds_is_drawn(tmp_path):
    frozen = history.load(FROZEN_RUN)
    assert json.loads(frozen.to_json()) == json.loads(FROZEN_RUN.read_bytes())
    assert {each.verdict for each in frozen.failures.values()} == {"wrong", "cannot run"}
    engine = timing(kind="decode", shape="tiny", tokens=None, settings={"requests": 16})
    frozen.record("decode[tiny]", engine)
    plot([run(), frozen], tmp_path / "plot.svg")
    words = "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    kinds = "experts", "quantizers", "Rotations", "Attention", "tiny, requests: 16"
    assert [word for word in (*kinds, "by_32", "granite, tokens: 1") if word not in words] == []


def test_compare_fails_on_a_missing_case(tmp_path):
    replace(run(machine.hardware()), timings={"kernel[gone]": timing()}).save(tmp_path)
    options = (
        "--compare",
        "--save",
        f"--history={tmp_path}",
        "-k",
        "test_kernel and w4a16-o and not 6]",
    )
    # As on a machine that has only torch.
    absent = *ENGINES, "brevitas", "pydantic", "safetensors", "matplotlib"
    done = pytest_without(absent, "benchmarks", *options)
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
