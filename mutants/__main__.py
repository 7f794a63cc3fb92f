"""`python -m mutants [OPTIONS] [NAME ...]`. Exits with 1 unless the suite catches each one."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from brevitas_vllm.lockstep.workloads import SHORT
from brevitas_vllm.reports.schema import CheckResult, load
from brevitas_vllm.utils.shards import SHARD, share_of
from brevitas_vllm.utils.text import aligned

from .limits import LONG_MODEL, VERIFIED
from .mutant import Mutant
from .table import MUTANTS

ROOT = Path(__file__).parents[1]
_PACKAGES = {
    "brevitas_vllm": "brevitas_vllm",
    "conformance": "brevitas_vllm_conformance",
    "fixtures": "brevitas_vllm_fixtures",
}
_CATCHES = "values", "refusal"
_NOT_RUN = "(not run)"  # The top-5 check has no regimes, so it is left out for their faults.
# These stay far from an engine's limits, so they must pass a fault that `verify` has to catch.
_SMALL_WORKLOADS = SHORT, "long", "crowded", "prefix", "preempted", "sampled"
_TOP_N = {None: "passes", "values": "fails", "refusal": "(refused)"}


@dataclass(frozen=True)
class Verdict:
    failures: list[CheckResult]
    top_n: str
    at: str
    problem: str = ""  # why a catch does not count

    @property
    def catch(self) -> CheckResult | None:
        """A crash does not count, because on other hardware the same fault might not crash."""
        if self.problem:
            return None
        caught = (result for result in self.failures if result.cause in _CATCHES)
        return next((result for result in caught if re.match(self.at, result.message)), None)

    @property
    def ours(self) -> str:
        if self.problem:
            return self.problem
        if self.catch:
            return f"caught by {self.catch.cause}"
        if any(result.cause in _CATCHES for result in self.failures):
            return "FAILS ELSEWHERE"
        return "CRASHED" if self.failures else "passes"


def _run_planted(mutant: Mutant, *words: str) -> tuple[dict[str, CheckResult], str]:
    """Runs a command on a copy that has the fault. Returns its report's tests, and its output."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for source, installed in _PACKAGES.items():
            shutil.copytree(ROOT / source, copy / installed)
        shutil.copy(ROOT / "mutants/top_n.py", copy / _PACKAGES["conformance"] / "test_top_n.py")
        mutant.plant(copy)
        program = "from brevitas_vllm.cli import main; main()"
        run = subprocess.run(
            [sys.executable, "-c", program, *words, f"--report={copy}"],
            cwd=copy,
            # Two of these run at once, and their idle threads would spin against each other.
            env=os.environ | {"PYTHONPATH": scratch, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        return load(copy).tests if (copy / "report.json").exists() else {}, run.stdout + run.stderr


def _export_long_model(architecture: str, folder: Path) -> None:
    from brevitas_vllm import export
    from brevitas_vllm_fixtures.case_models import build

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        export(build("types", architecture, "bf16", **LONG_MODEL).model, folder)


def _run_verify(mutant: Mutant, checkpoint: Path) -> Verdict:
    results, output = _run_planted(mutant, "verify", str(checkpoint))
    if not results:
        return Verdict([], _NOT_RUN, mutant.at, f"CRASHED ({output.strip()[-300:]})")
    failed = {name: each for name, each in results.items() if each.outcome == "failed"}
    if not mutant.workload:
        return Verdict([*failed.values()], _NOT_RUN, mutant.at)
    small = [name for name in _SMALL_WORKLOADS if f"verify[{name}]" in failed]
    own = [each for name, each in failed.items() if name == f"verify[{mutant.workload}]"]
    return Verdict(own, _NOT_RUN, mutant.at, f"FAILS {', '.join(small)}" * bool(small))


def _run_suite(mutant: Mutant) -> Verdict:
    tests = f"({mutant.tests or mutant.case}) or test_top_n[{mutant.case}]"
    if mutant.workload:
        tests = f"{mutant.case}-{SHORT}] or {mutant.case}-{mutant.workload}]"
    # An engine whose ranks wait for each other is given up well before the suite's default.
    results, output = _run_planted(mutant, "conformance", "-k", tests, "--engine-timeout=240")
    top_n = results.pop(f"test_top_n[{mutant.case}]", None)
    has_no_top_n = mutant.case.endswith("_workloads") or mutant.case.startswith("methods-")
    if not (top_n or has_no_top_n) or all(
        result.outcome == "skipped" for result in results.values()
    ):
        sys.exit(f"No test of {mutant.case} ran:\n{output}")
    problem = ""
    if mutant.workload:
        short, own = (f"test_workload[{mutant.case}-{name}]" for name in (SHORT, mutant.workload))
        problem = "" if results[short].outcome == "passed" else "FAILS THE SHORT WORKLOAD"
        results = {own: results[own]}
    failures = [result for result in results.values() if result.outcome == "failed"]
    theirs = _TOP_N.get(top_n.cause, "(crashed)") if top_n else _NOT_RUN
    return Verdict(failures, theirs, mutant.at, problem)


def _control(mutant: Mutant) -> str:
    return f"no fault in {mutant.tests or mutant.case}"


def shard_of(names: list[str], index: int, count: int) -> list[str]:
    """Mutants of one case stay together, so that only one shard runs that case without a fault."""
    own = share_of(Counter(_control(MUTANTS[name]) for name in names), index, count)
    return [name for name in names if _control(MUTANTS[name]) in own]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mutants", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MUTANTS))
    parser.add_argument(
        "--url",
        action="store_true",
        help="serve weight-only models with the faults, and try `verify --url` in the suite's "
        "place; exits with 1 after a false alarm, or if it catches fewer than two thirds",
    )
    parser.add_argument("--shard", **SHARD)
    options = parser.parse_args()
    names = options.names or list(MUTANTS)
    if unknown := set(names) - MUTANTS.keys():
        parser.error(f"no mutant is called {unknown.pop()}; --help lists them")
    if options.shard and options.url:
        parser.error("--url judges all the mutants together, so it takes no --shard")
    if options.shard:
        names = shard_of(names, *options.shard)
    if options.url:
        from . import url

        for name in filter(url.why_not_applicable, options.names):
            parser.error(f"{name} does not apply, since it needs {url.why_not_applicable(name)}")
        return url.run([name for name in names if not url.why_not_applicable(name)])
    # Each case also runs without a fault, since a case that always fails would catch nothing.
    sound = {_control(MUTANTS[n]): replace(MUTANTS[n], file=None, workload=None) for n in names}
    runs, verdicts = sound | {name: MUTANTS[name] for name in names}, {}

    def run(mutant: Mutant) -> Verdict:
        if mutant.case in VERIFIED:
            return _run_verify(mutant, Path(scratch, mutant.case))
        return _run_suite(mutant)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        for case in VERIFIED.keys() & {mutant.case for mutant in runs.values()}:
            _export_long_model(VERIFIED[case], Path(scratch, case))
        for name, verdict in zip(runs, pool.map(run, runs.values()), strict=True):
            verdicts[name] = verdict
            first = verdict.catch or next(iter(verdict.failures), None)
            why = f": {first.message.splitlines()[0][:320]}" if first else ""
            print(f"{name} {verdict.ours}{why}", flush=True)

    rows = [("mutant", "kind", "case", "this suite", "top-5 check", "top-5 without the fault")]
    for name in names:
        mutant, verdict = MUTANTS[name], verdicts[name]
        control = verdicts[_control(mutant)].top_n
        rows.append((name, mutant.kind, mutant.case, verdict.ours, verdict.top_n, control))
    missed = [name for name in names if not verdicts[name].catch]
    alarms = [name for name in sound if verdicts[name].failures]
    print("", *aligned(rows), "", sep="\n")
    print(f"This suite caught {len(names) - len(missed)} of {len(names)}.", *missed)
    theirs = [row[4] for row in rows[1:] if row[4] != _NOT_RUN]
    print(f"The top-5 check passed {theirs.count('passes')} of the {len(theirs)} that it ran on.")
    print(f"False alarms of this suite: {len(alarms)} in {len(sound)} cases.", *alarms)
    return int(bool(missed or alarms))


if __name__ == "__main__":
    sys.exit(main())
