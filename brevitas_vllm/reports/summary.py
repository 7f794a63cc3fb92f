"""What every form of the report shows: the matrix, the margins and the failures."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import get_args

from .schema import CheckResult, EngineSummary, MatrixCell, Outcome, SuiteReport

MAIN_PACKAGES = "brevitas-vllm", "vllm", "brevitas", "torch", "transformers", "triton", "numba"


def worst(results: list[CheckResult]) -> Outcome | None:
    outcomes = {result.outcome for result in results}
    return next((outcome for outcome in get_args(Outcome) if outcome in outcomes), None)


@dataclass
class MatrixRow:
    """One engine of the matrix. It has no `engine` if that never gave a result."""

    place: MatrixCell
    engine: EngineSummary | None
    results: dict[str, CheckResult] = field(default_factory=dict)

    @property
    def outcome(self) -> Outcome | None:
        return worst(list(self.results.values()))

    def cell(self, handler: str) -> tuple[Outcome, float] | None:
        share = self.engine.handlers.get(handler) if self.engine else None
        if share is None:
            return None
        if share <= 1:
            return "passed", share
        return "expected" if self.outcome == "expected" else "failed", share


def rows(report: SuiteReport) -> list[MatrixRow]:
    found: dict[str, MatrixRow] = {}
    for name, result in report.tests.items():
        if (place := result.place) and result.was_needed:
            row = found.setdefault(place.engine, MatrixRow(place, report.engines.get(place.engine)))
            row.results[name] = result
    return sorted(found.values(), key=lambda row: (row.place.table == "control", row.place.engine))


def margins(report: SuiteReport) -> dict[str, dict[str, float]]:
    """For each stage and dtype, the largest share of its bound that a passing engine used."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for row in rows(report):
        if row.engine and all(share <= 1 for share in row.engine.stages.values()):
            for stage, share in row.engine.stages.items():
                found[stage][row.place.dtype] = max(share, found[stage].get(row.place.dtype, 0))
    return dict(found)


def kernels(report: SuiteReport) -> dict[str, int]:
    """For each kernel, the number of engines in which it ran."""
    ran = [{k for own in e.kernels.values() for k in own} for e in report.engines.values()]
    return {name: sum(name in own for own in ran) for name in sorted(set().union(*ran))}


@dataclass
class Failure:
    """Tests that failed alike, as all of an engine's do if it crashes."""

    result: CheckResult
    names: list[str]


def failures(report: SuiteReport, outcome: Outcome) -> list[Failure]:
    found: dict[object, Failure] = {}
    for name, result in report.having(outcome).items():
        key = result.place and result.place.engine, result.layer or result.message, result.reason
        found.setdefault(key, Failure(result, [])).names.append(name)
    return list(found.values())
