"""Exports and verifies a tiny model of each type. Exits with 1 if one crashes or is wrong."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from .page import page
from .results import FAULTS, Outcome, Results, pending, resumed, save
from .survey import survey
from .workers import run_all, serve

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "sweep/results.json", ROOT / "docs/sweep.md"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="run just these model types")
    parser.add_argument("--again", action="store_true", help="also run those that did not pass")
    parser.add_argument("--fresh", action="store_true", help="drop all results first")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="types to run at a time")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FILE")
    return parser


def _run(results: Results, types: list[str], jobs: int, file: Path) -> None:
    logs = Path(tempfile.mkdtemp(prefix="sweep-"))
    print(f"Running {len(types)} types. Each that does not pass has a log in {logs}", flush=True)
    for name, result in run_all(types, jobs, partial(serve, logs)):
        results.types[name] = result
        save(results, file)
        cause = f": {result.cause}" if result.cause else ""
        print(f"{name} {result.outcome} ({result.seconds} s){cause}", flush=True)


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    file = options.results.resolve()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if not file.parent.is_dir():
        parser.error(f"there is no folder {file.parent}")
    # On tensors this small, more threads only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # vLLM would stay in this process's memory, and its choice of platform in the environment.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        setting, types = pool.submit(survey).result()
    if unknown := [name for name in options.types if name not in types]:
        parser.error(f"there is no type {unknown[0]}; choose from {', '.join(types)}")
    try:
        results = Results(setting) if options.fresh else resumed(file, setting, types)
    except ValueError:
        parser.error(f"{file} holds no results of a sweep; --fresh replaces it")
    chosen = list(dict.fromkeys(options.types))
    try:
        if to_run := chosen or pending(results, types, again=options.again):
            _run(results, to_run, options.jobs, file)
    finally:
        # An interrupted run also leaves a page that agrees with the results.
        save(results, file)
        (PAGE if file == RESULTS.resolve() else Path(f"{file}.md")).write_text(
            page(results), encoding="utf-8"
        )
    counts = Counter(result.outcome for result in results.types.values())
    print(f"Of {len(types)} types:", ", ".join(f"{counts[each]} {each}" for each in Outcome))
    return int(any(results.types[name].outcome in FAULTS for name in chosen or types))


if __name__ == "__main__":
    sys.exit(main())
