"""Runs stages under a time limit each, and keeps what they have done in one folder."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from brevitas_vllm.kernels.gpu.tiles import TUNED

from . import journal

Outcome = Literal["passed", "failed", "out of time", "skipped"]
GOOD = "passed", "skipped"
# After an interrupt, pytest gets this long to print its report.
GRACE_SECONDS = 15


@dataclass(frozen=True)
class Job:
    """One run of one stage."""

    name: str
    out: Path
    seconds: float
    resume: bool

    @property
    def _journal(self) -> Path:
        return self.out / "tests.jsonl"

    def counts(self) -> Counter[str]:
        return Counter(x.outcome for x in journal.read(self._journal) if x.stage == self.name)

    def python(self, *arguments: object) -> int | None:
        """The exit status, or None if the time ran out. No process that it starts outlives it."""
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=Path(__file__).parents[1], start_new_session=True)
        try:
            return process.wait(self.seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def pytest(self, *arguments: object) -> Outcome:
        """A stage in which no test passes has shown nothing, and fails."""
        tiles = hashlib.sha256(TUNED.read_bytes()).hexdigest()[:16]

        def stands(entry: journal.Entry) -> bool:
            is_done = self.resume and entry.tiles == tiles and entry.outcome in GOOD
            return is_done or entry.stage != self.name

        journal.write(self._journal, list(filter(stands, journal.read(self._journal))))
        # It is one word, or pytest would take the file's folder for that of the tests.
        option = f"--journal={json.dumps([str(self._journal), self.name, tiles])}"
        status = self.python("-m", "pytest", "-p", "benchmarks.journal", option, *arguments)
        # pytest exits with 5 if no test was left to run.
        return outcome_of(0 if status == 5 else status, bool(self.counts()["passed"]))


def outcome_of(status: int | None, has_result: bool = True) -> Outcome:
    if status is None:
        return "out of time"
    return "passed" if status == 0 and has_result else "failed"


@dataclass(frozen=True)
class Stage:
    # All stages of a phase run, and those of the next only if none has failed or run out of time.
    phase: str
    run: Callable[[Job], Outcome]
    needs: str | None = None  # Without this package, it is skipped.


def recorded(out: Path) -> dict[str, dict[str, Any]]:
    file = out / "stages.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def _record(job: Job, outcome: Outcome, seconds: float) -> None:
    own = {"outcome": outcome, "seconds": round(seconds), "tests": job.counts()}
    text = json.dumps(recorded(job.out) | {job.name: own}, indent=1)
    (job.out / "stages.json").write_text(text + "\n", encoding="utf-8")


def _run_stage(stage: Stage, job: Job) -> Outcome:
    # If this process is killed, an earlier success must not stand for this run.
    _record(job, "failed", 0)
    start, is_possible = time.monotonic(), not stage.needs or find_spec(stage.needs)
    outcome = stage.run(job) if is_possible else "skipped"
    _record(job, outcome, time.monotonic() - start)
    counts = "".join(f", {count} {what}" for what, count in job.counts().items())
    print(f"Stage {job.name}: {outcome}{counts if is_possible else f', for lack of {stage.needs}'}")
    sys.stdout.flush()
    return outcome


def run_stages(
    stages: Mapping[str, Stage], names: Sequence[str], out: Path, seconds: float, resume: bool
) -> list[str]:
    """Runs the named stages in the table's order. Returns those that did not succeed."""
    out.mkdir(parents=True, exist_ok=True)
    for _, phase in groupby((x for x in stages if x in names), lambda name: stages[name].phase):
        jobs = [Job(name, out.resolve(), seconds, resume) for name in phase]
        if bad := [job.name for job in jobs if _run_stage(stages[job.name], job) not in GOOD]:
            return bad
    return []
