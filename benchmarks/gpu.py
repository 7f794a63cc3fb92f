"""Tests, tunes and records the Triton kernels on this GPU: `python -m benchmarks.gpu [STAGE ...]`.

It runs from a checkout, and needs torch, Triton, Brevitas, pytest, pytest-xdist and
pytest-benchmark. Each stage saves its result, so that a machine with a time limit can run a few.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from brevitas_vllm.kernels.gpu.tiles import TUNED, gpu_of

from .cases import DEVICE
from .tuning import tune

# Compiling takes nearly all of a test's time, and each process takes half a gigabyte of the GPU.
_PROCESSES = min(len(os.sched_getaffinity(0)), 16)
_TESTS = Path("tests/kernels/gpu")
_GRAPHS = _TESTS / "test_graphs.py"


def _pytest(result: Path, *arguments: object) -> int:
    command = [sys.executable, "-m", "pytest", f"--junitxml={result}", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1]).returncode


def _test(result: Path, *arguments: object) -> int:
    options = f"--confcutdir={_TESTS}", "--full", f"--numprocesses={_PROCESSES}"
    return _pytest(result, *options, *arguments)


def _kernels(out: Path) -> int:
    # The ceilings are for the pinned Triton, and need no GPU.
    left_out = (f"--ignore={each}" for each in (_GRAPHS, _TESTS / "test_compilation.py"))
    return _test(out / "kernels.xml", _TESTS, *left_out)


def _tune(out: Path) -> int:
    tiles, times = tune(_PROCESSES)
    (out / "tiles.json").write_text(json.dumps(times) + "\n", encoding="utf-8")
    before = TUNED.read_bytes()
    tuned = json.loads(before) | {gpu_of(DEVICE).name: tiles}
    TUNED.write_text(json.dumps(tuned, sort_keys=True) + "\n", encoding="utf-8")
    # The tiles were tuned on one format each, but they serve all.
    if status := _test(out / "tuned.xml", _TESTS / "test_programs.py", "-k", "not quantizer"):
        TUNED.write_bytes(before)
    return status


STAGES: dict[str, Callable[[Path], int]] = {
    "kernels": _kernels,
    "graphs": lambda out: _test(out / "graphs.xml", _GRAPHS),
    "tune": _tune,
    "benchmarks": lambda out: _pytest(out / "benchmarks.xml", "benchmarks", "--save"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}, or none")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), metavar="DIR")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    if DEVICE.type != "cuda":
        sys.exit("torch finds no GPU.")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in (name for name in STAGES if name in (options.stages or STAGES)):
        if STAGES[name](options.out.resolve()):
            sys.exit(f"The stage {name} failed. Its result is in {options.out}.")


if __name__ == "__main__":
    main()
