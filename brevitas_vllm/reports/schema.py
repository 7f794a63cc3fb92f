"""Report format 1. The pages and the comparison are made from this record alone."""

import json
from collections import Counter
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal

from packaging.utils import canonicalize_name
from pydantic import BaseModel, ConfigDict, ValidationError

from ..errors import RefusedError
from ..utils.validation import first_problem

FORMAT_VERSION = 1
RECORD = "report.json"
# Worst first. An "expected" failure is one that an expectations file allows.
Outcome = Literal["failed", "expected", "passed", "skipped"]
# In this order: a value out of bounds, a refusal, a crashed or hung engine, any other exception.
Cause = Literal["values", "refusal", "engine", "error"]

# How the reason begins for which a control is skipped, if its quantized cases all passed.
CONTROL_NOT_NEEDED = "no quantized case of this control failed"
# pytest's options that leave tests out, by its names for them. A report's `arguments` have them.
SELECTORS = {
    "keyword": "-k",
    "markexpr": "-m",
    "deselect": "--deselect",
    "ignore": "--ignore",
    "ignore_glob": "--ignore-glob",
}
# A report of `verify` has this test only if it failed, as after an edit of the config.
CONFIG_TEST = "verify[config]"


def installed_versions() -> dict[str, str]:
    return dict(
        sorted({canonicalize_name(d.name): d.version for d in distributions() if d.name}.items())
    )


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Point(_Record):
    """The comparison that came closest to its bound, or went furthest past it, in one layer."""

    layer: str
    stage: str
    error: float
    bound: float
    share: float  # error / bound, which is infinite where an exact comparison failed


class WorkloadSummary(_Record):
    reached: bool  # whether it got into its regime
    summary: str


class EngineSummary(_Record):
    """One engine that was started and compared."""

    kernels: dict[str, list[str]]  # by scheme
    profile: list[Point]  # in the model's order
    stages: dict[str, float]  # the largest share of a bound that was used, by stage
    handlers: dict[str, float] = {}  # and by handler type
    # and by range of positions in a request, each under its first position
    positions: dict[int, float] = {}
    workloads: dict[str, WorkloadSummary] = {}
    notes: list[str] = []  # how it ran, and what a pass on it does not cover
    # These are digests of a user's checkpoint and adapters, which do not depend on their paths.
    checkpoint: str | None = None
    adapters: list[str] = []


class MatrixCell(_Record):
    """Where an engine test stands in the matrix."""

    table: str
    architecture: str
    dtype: str
    layout: str
    check: str
    engine: str


class CheckResult(_Record):
    outcome: Outcome
    place: MatrixCell | None = None
    share: float | None = None
    cause: Cause | None = None
    layer: str | None = None  # the first that failed
    message: str | None = None
    reason: str | None = None  # why it was skipped or expected
    repeat: str | None = None
    seconds: float | None = None

    @property
    def was_needed(self) -> bool:
        return self.outcome != "skipped" or not (self.reason or "").startswith(CONTROL_NOT_NEEDED)


class OpResult(_Record):
    """The comparison of one op that came closest to its bound, or went furthest past it."""

    place: str
    measure: str
    share: float
    smallest_gain: float | None = None  # that would have failed there
    in_tower: bool = False


class Verified(_Record):
    """What `verify` printed, and the result of each op."""

    checkpoint: str  # as the user named it
    passed: bool
    verdict: str
    setting: dict[str, str]
    sensitivity: str | None = None
    covered: dict[str, str]
    not_covered: list[str]
    ops: list[OpResult]  # in the model's order


class ShardOfRun(_Record):
    index: int  # from 1
    count: int
    selection: str  # a digest of the names of the tests that were divided

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


class SuiteReport(_Record):
    format_version: Literal[1] = 1
    date: str
    seconds: float
    seed: int
    arguments: list[str]
    platform: str | None = None
    versions: dict[str, str]  # of every installed package
    finished: bool
    stale: list[str] = []  # what is out of date in the expectations file
    tests: dict[str, CheckResult]
    engines: dict[str, EngineSummary]
    deselected: int = 0  # how many of the suite's tests an option such as -k left out
    workloads: list[str] = []  # all that the release has, whether or not they ran
    notes: list[str] = []  # what else a pass does not cover
    suite: str | None = None  # a digest of the suite's source, which tells releases apart
    shard: ShardOfRun | None = None
    verified: Verified | None = None  # A report of `verify` has this, and its pages show only it.

    @property
    def is_partial(self) -> bool:
        return bool(self.deselected or self.shard)

    def having(self, outcome: Outcome) -> dict[str, CheckResult]:
        return {name: result for name, result in self.tests.items() if result.outcome == outcome}

    @property
    def emptiness(self) -> str | None:
        """Why this run proves nothing, whatever its failures."""
        cases = [(r.place.table, r) for r in self.tests.values() if r.place]
        # Neither a control nor a test that compares no values can stand in for the others.
        deciding = [r for table, r in cases if table != "control"] or [r for _, r in cases]
        deciding = [r for r in deciding if r.outcome != "passed" or r.share is not None]
        if not self.finished:
            return "the run did not finish"
        if not any(result.outcome == "passed" for result in deciding or self.tests.values()):
            return "no case passed, so this run proves nothing"
        return None

    @property
    def problem(self) -> str | None:
        """Why this run does not pass."""
        if failed := len(self.having("failed")):
            return f"{failed} of {len(self.tests)} tests failed"
        return self.emptiness

    @property
    def compared_workloads(self) -> dict[str, int]:
        """For each workload, the number of engines in which it reached its regime."""
        engines = self.engines.values()
        return Counter(name for e in engines for name, each in e.workloads.items() if each.reached)

    @property
    def gaps(self) -> list[str]:
        """What this run left out of all that it could have covered."""
        if self.shard:
            return [f"This is only shard {self.shard}; `brevitas-vllm merge` gives the verdict."]
        total = len(self.tests) + self.deselected
        missing = [name for name in self.workloads if name not in self.compared_workloads]
        gaps = [f"Only {len(self.tests)} of the {total} tests were chosen."] * bool(self.deselected)
        return gaps + [f"Workloads not compared: {', '.join(missing)}."] * bool(missing)

    @property
    def verdict(self) -> str:
        if self.problem:
            return f"FAILED: {self.problem}."
        needed = [result for result in self.tests.values() if result.was_needed]
        count = Counter(result.outcome for result in needed)
        cases = {result.place.engine for result in needed if result.place}
        unproven = len(cases - self.engines.keys())
        unneeded = len(self.tests) - len(needed)
        return (
            f"PASSED: {count['passed']} test{'s' * (count['passed'] != 1)} passed, "
            f"{count['expected']} failed as expected, and {count['skipped']} were skipped."
            + f" {unproven} of {len(cases)} engine cases were not compared." * bool(unproven)
            + f" {unneeded} controls were not needed." * bool(unneeded)
            + "".join(f" {gap}" for gap in self.gaps)
        )


def record_at(path: Path) -> Path:
    """A user may name the file, or the folder that holds it."""
    return path / RECORD if path.is_dir() else path


def load(path: Path) -> SuiteReport:
    file = record_at(path)
    try:
        saved = json.loads(file.read_bytes())
        version = saved.get("format_version") if isinstance(saved, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            cause = f"its format_version is {version}. Upgrade brevitas-vllm"
        else:
            return SuiteReport.model_validate(saved)
    except ValidationError as error:
        cause = f"{first_problem(error)}. Give a report.json that `conformance --report` wrote"
    except (OSError, ValueError) as error:
        cause = f"{error}. Give a report.json that `conformance --report` wrote"
    raise RefusedError(f"Cannot read the report {file}: {cause}.")
