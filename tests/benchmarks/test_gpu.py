"""`python -m benchmarks.gpu` on a CPU, with small programs in place of the GPU's stages."""

import json
import subprocess
from itertools import starmap
from types import SimpleNamespace

import pytest

from benchmarks import gpu, history, journal, stages, tuning
from benchmarks.stages import Job, Stage, recorded, run_stages
from benchmarks.tuning import candidates, fastest
from brevitas_vllm.kernels.gpu.tiles import DEFAULTS, Tile
from tests.benchmarks.running import ENGINES, pytest_without
from tests.benchmarks.test_history import run

TESTS = """
import os, pathlib, signal
def test_first(): pathlib.Path(__file__).with_name("ran").open("a").write("x")
def test_first_too():
    if not pathlib.Path(__file__).with_name("mended").exists(): os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    (tmp_path / "checkout").mkdir()
    (file := tmp_path / "checkout/tuned.json").write_text("{}")
    monkeypatch.setattr(gpu, "TUNED", file)
    monkeypatch.setattr(stages, "TUNED", file)
    return file


def test_a_phase_runs_whole_and_a_failure_stops_the_next(tmp_path):
    ends = {"a": "failed", "b": "out of time", "c": "passed"}
    table = {name: Stage("tests", lambda job: ends[job.name]) for name in ends}
    table["d"] = Stage("tests", pytest.fail, needs="no_such_package")
    table["e"] = Stage("timing", lambda _: "passed")
    assert run_stages(table, list("edcba"), tmp_path, 1, False) == ["a", "b"]
    assert {k: own["outcome"] for k, own in recorded(tmp_path).items()} == ends | {"d": "skipped"}
    assert run_stages(table, list("ce"), tmp_path, 1, False) == []
    assert list(recorded(tmp_path)) == list("abcde")


def test_a_stage_that_hangs_is_ended_with_all_its_processes(tmp_path, monkeypatch):
    def once_it_has_a_child(*arguments, **options):
        process = popen(*arguments, **options, stdout=subprocess.PIPE)
        process.stdout.readline()
        pipes.append(process.stdout)
        return process

    pipes, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", once_it_has_a_child)
    monkeypatch.setattr(stages, "GRACE_SECONDS", 0.01)
    code = (
        "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "if os.fork(): print('started', flush=True)\n"
        "time.sleep(120); print('survived')"
    )
    assert stages.outcome_of(Job("a", tmp_path, 0.01, False).python("-c", code)) == "out of time"
    with pipes[0] as pipe:
        assert pipe.read() == b""


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.full(but=["0"])
def test_a_killed_stage_keeps_its_results_and_resumes(tmp_path, monkeypatch, tuned, workers):
    def run_once(*, resume):
        options = ("-p", "xdist", "-n", workers) if workers else ()
        table = {"a": Stage("tests", lambda job: job.pytest(tmp_path / "test_a.py", *options))}
        bad = run_stages(table, ["a"], tmp_path / "out", 600, resume)
        return bad, len((tmp_path / "ran").read_text())

    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_a.py").write_text(TESTS)
    # Without it, a test's name would depend on where the checkout lies.
    (tmp_path / "pytest.ini").touch()
    assert run_once(resume=False) == (["a"], 1)
    first = journal.read(tmp_path / "out/tests.jsonl")[0]
    assert (first.test, first.outcome) == ("test_a.py::test_first", "passed")
    (tmp_path / "mended").touch()
    assert run_once(resume=True) == ([], 1)
    assert recorded(tmp_path / "out")["a"]["tests"] == {"passed": 2}
    if workers:
        assert run_once(resume=True) == ([], 1)
        assert run_once(resume=False) == ([], 2)
        tuned.write_text('{"other": "tiles"}')
        assert run_once(resume=True) == ([], 3)


def test_a_stage_that_only_skips_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_a.py").write_text("import pytest\ndef test(): pytest.skip('no GPU')")
    job = Job("a", tmp_path, 600, False)
    assert (job.pytest(tmp_path / "test_a.py"), job.counts()) == ("failed", {"skipped": 1})


def test_tuning_keeps_the_tile_in_use_unless_another_is_clearly_faster():
    current, other, third = list(candidates("decode", 0, Tile(16, 64, 256, 4, 4, 1)))[:3]
    assert fastest({current: [1, 100], other: [0.99, 99]}, current) == current
    assert fastest({current: [1, 100], other: [0.5, 110], third: [1, 80]}, current) == other
    assert fastest({other: [5, 500]}, current) == other


def test_tuning_keeps_each_size_class_that_it_has_finished(tmp_path, monkeypatch):
    """The made-up times fall with a tile's rows, and the tallest tiles do not compile."""
    in_use = {"decode": [Tile(*each) for each in DEFAULTS["sm_90"]["decode"]]}
    tried, stops_at = set(), [1]

    def call(table, at, tile, *_):
        if at in stops_at:
            raise KeyboardInterrupt
        tried.add(at)
        if tile.block_rows == 256:
            raise RuntimeError("too large")
        return lambda: 1 / in_use[table][at].block_rows

    monkeypatch.setattr(tuning, "_call", call)
    monkeypatch.setattr(tuning, "tiles_of", lambda _: in_use)
    monkeypatch.setattr(tuning.machine, "best_seconds", lambda call: call())
    pool = SimpleNamespace(starmap=lambda work, jobs, **_: list(starmap(work, jobs)))
    with pytest.raises(KeyboardInterrupt):
        tuning.tune("decode", file := tmp_path / "tiles.json", pool, resume=False)
    tried.clear()
    stops_at.clear()
    tuning.tune("decode", file, pool, resume=True)
    assert tried == {1, 2}
    assert [Tile(*x["best"]).block_rows for x in json.loads(file.read_bytes())] == [128] * 3


@pytest.mark.parametrize("outcome", ["passed", "failed", "out of time"])
def test_tuned_tiles_stay_only_if_their_tests_pass(tmp_path, monkeypatch, tuned, outcome):
    def test(*_):
        tested.append(json.loads(tuned.read_bytes())["interpreter"]["fp8"])
        return outcome

    best, tested = [64, 64, 128, 4, 3, 2], []
    found = [{"table": "fp8", "size_class": 1, "best": best}]
    (tmp_path / "tiles.json").write_text(json.dumps(found))
    monkeypatch.setattr(gpu, "_test", test)
    assert gpu.STAGES["tiles"].run(Job("tiles", tmp_path, 1, False)) == outcome
    first, _, last = map(list, DEFAULTS["sm_90"]["fp8"])
    assert tested == [[first, best, last]]
    assert (tuned.read_text() != "{}") == (outcome == "passed")
    assert (tmp_path / "tuned.json").exists() == (outcome == "passed")


def test_timings_reach_the_history_only_when_all_stages_have_passed(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "HISTORY", tmp_path / "history")
    history.add_to(tmp_path / "timings.json", run())
    table = {name: Stage("all", lambda _: "passed") for name in gpu.STAGES} | {
        "save": gpu.STAGES["save"]
    }
    assert run_stages(table, [x for x in table if x != "graphs"], tmp_path, 1, False) == ["save"]
    assert history.runs_on("zen", tmp_path / "history") == []
    for _ in range(2):
        assert run_stages(table, ["graphs", "save"], tmp_path, 1, False) == []
    assert history.runs_on("zen", tmp_path / "history") == [run()]


def collected(absent, *arguments):
    done = pytest_without(absent, *arguments, "--collect-only", "-q")
    assert done.returncode == 0, done.stdout
    return [line for line in done.stdout.splitlines() if "::" in line]


@pytest.mark.full
def test_without_vllm_each_benchmark_is_in_one_stage():
    # Without vLLM, other methods have no cases. Those of the engine are collected, and skip.
    arguments = (own[1:] for name, own in gpu.BENCHMARK_PARTS.items() if name != "methods")
    cases = [case for own in arguments for case in collected(ENGINES, *own)]
    assert sorted(cases) == sorted(collected(ENGINES, "benchmarks"))


@pytest.mark.full
def test_without_vllm_each_kind_of_op_is_checked_and_timed(tmp_path):
    kinds = "granite-mxfp4_rotated-1]", "fp8_keys-1]", "by_32-1]", "float_cache-decode_1]"
    options = f"--record={tmp_path / 'run.json'}", "-k", " or ".join([*kinds, "brevitas[fp8-1]"])
    done = pytest_without(ENGINES, "benchmarks", *options)
    assert len(history.load(tmp_path / "run.json").timings) == 5, done.stdout


@pytest.mark.full
def test_benchmarks_do_not_run_side_by_side():
    done = pytest_without(ENGINES, "benchmarks", "-n2")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "Leave out -n" in done.stderr


@pytest.mark.full
def test_without_vllm_each_test_of_the_kernels_is_in_one_stage():
    # On a GPU, the simulations skip themselves before they import vLLM.
    tests = *gpu.TESTS, "--ignore-glob=*/test_simulated_*"
    parts = [collected(ENGINES, *tests, *words) for words in gpu.TEST_PARTS.values()]
    assert sorted(test for part in parts for test in part) == sorted(collected(ENGINES, *tests))
