"""Tests, tunes and records the kernels on this GPU: `python -m benchmarks.gpu [STAGE ...]`.

It runs from a checkout, and needs torch, Triton, Brevitas, pytest, pytest-xdist and
pytest-benchmark. Each stage has a time limit and keeps what it has done, so that a machine which is
lent for minutes at a time can run a few.
"""

import argparse
import json
import os
import shutil
import signal
import sys
from dataclasses import astuple
from functools import partial
from pathlib import Path

from brevitas_vllm.kernels.gpu.tiles import DEFAULTS, TUNED, gpu_of, tiles_of

from . import history
from .cases import DEVICE
from .models import MODELS
from .options import HISTORY
from .stages import GOOD, Job, Outcome, Stage, outcome_of, recorded, run_stages

# With the start of this process and the time to end a stage, that is under eight minutes.
_SECONDS = 440
# Compiling takes nearly all of a test's time, and each process takes half a gigabyte of the GPU.
_PROCESSES = min(len(os.sched_getaffinity(0)), 16)
_TESTS = "tests/kernels/gpu"
_LINEAR, _METHODS, _ENGINE = (f"benchmarks/test_{x}.py" for x in ("linear", "methods", "engine"))
_TILES, _TIMINGS = "tiles.json", "timings.json"


def _parts(words: dict[str, str], rest: str) -> dict[str, tuple[str, str]]:
    """Arguments by stage, for which each test is in the first stage whose words it has."""
    parts, earlier = {}, []
    for name, own in words.items():
        parts[name] = "-k", " and ".join([f"({own})", *earlier])
        earlier.append(f"not ({own})")
    return parts | {rest: ("-k", " and ".join(earlier))}


# The ceilings are for the pinned Triton, and need no GPU.
TESTS = _TESTS, f"--confcutdir={_TESTS}", "--full", f"--ignore={_TESTS}/test_compilation.py"
TEST_PARTS = _parts(
    {
        "graphs": "test_graphs",
        "matmuls": "test_outputs_are_within_the_bound",
        "activations": "quantizer or rotation or attention",
    },
    "kernels",
)
_OF_LAYERS = _parts({"peers": "test_other"}, "layers")
*_FIRST_MODELS, _LAST_MODEL = MODELS
_OF_ENGINES = _parts({f"engine-{name}": name for name in _FIRST_MODELS}, f"engine-{_LAST_MODEL}")
# For each stage of the benchmarks, the package that it needs and its arguments.
BENCHMARK_PARTS = {
    **{name: (None, _LINEAR, *_OF_LAYERS[name]) for name in reversed(_OF_LAYERS)},
    "ops": (None, "benchmarks", *(f"--ignore={x}" for x in (_LINEAR, _METHODS, _ENGINE))),
    "methods": ("vllm", _METHODS),
    **{name: ("vllm", _ENGINE, *words) for name, words in _OF_ENGINES.items()},
}


def _test(words: tuple[str, ...], job: Job) -> Outcome:
    return job.pytest(*TESTS, f"--numprocesses={_PROCESSES}", *words)


def _tune(table: str, job: Job) -> Outcome:
    arguments = table, job.out / _TILES, _PROCESSES, *["--resume"] * job.resume
    return outcome_of(job.python("-m", "benchmarks.tuning", *arguments))


def _install_tiles(job: Job) -> Outcome:
    """The tiles were tuned on one format each, but they serve all, and so all are tested."""
    if not (job.out / _TILES).exists():
        print(f"There is no {_TILES} in {job.out}. Run a stage that tunes first.")
        return "failed"
    gpu, found = gpu_of(DEVICE), json.loads((job.out / _TILES).read_bytes())
    tiles = {table: list(map(astuple, own)) for table, own in tiles_of(gpu).items()}
    for each in found:
        tiles[each["table"]][each["size_class"]] = each["best"]
    before, outcome = TUNED.read_bytes(), "failed"
    try:
        text = json.dumps(json.loads(before) | {gpu.name: tiles}, sort_keys=True)
        TUNED.write_text(text + "\n", encoding="utf-8")
        outcome = _test(("-k", "test_programs and not quantizer and not rotation"), job)
    finally:
        if outcome == "passed":
            shutil.copy(TUNED, job.out)
        else:
            TUNED.write_bytes(before)
    return outcome


def _benchmark(arguments: list[str], job: Job) -> Outcome:
    return job.pytest(*arguments, f"--record={job.out / _TIMINGS}")


def _save(job: Job) -> Outcome:
    """As with `--save`, only a whole run that has passed may become a baseline."""
    outcomes = {name: own["outcome"] for name, own in recorded(job.out).items()}
    if missing := [x for x in (*TEST_PARTS, *BENCHMARK_PARTS) if outcomes.get(x) not in GOOD]:
        print(f"Not saved, since these stages have not passed: {', '.join(missing)}.")
        return "failed"
    run = history.load(job.out / _TIMINGS)
    if run not in history.runs_on(run.hardware, HISTORY):
        print(f"Saved {run.save(HISTORY)}")
    return "passed"


STAGES = {
    **{name: Stage("tests", partial(_test, words)) for name, words in TEST_PARTS.items()},
    **{f"tune-{x}": Stage("tuning", partial(_tune, x)) for x in DEFAULTS["sm_90"]},
    "tiles": Stage("tiles", _install_tiles),
    **{
        name: Stage("benchmarks", partial(_benchmark, arguments), needs)
        for name, (needs, *arguments) in BENCHMARK_PARTS.items()
    },
    "save": Stage("save", _save),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}, or none")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), metavar="DIR")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="the limit for each stage")
    parser.add_argument("--resume", action="store_true", help="do only what has not passed in DIR")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    if DEVICE.type != "cuda":
        sys.exit("torch finds no GPU.")
    # Without a handler, Python would end at once, and leave a stage running or its tiles in place.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    names = options.stages or list(STAGES)
    if bad := run_stages(STAGES, names, options.out, options.seconds, options.resume):
        sys.exit(
            f"These stages did not pass: {', '.join(bad)}. What they did is in {options.out}, and "
            "--resume goes on from there."
        )


if __name__ == "__main__":
    main()
