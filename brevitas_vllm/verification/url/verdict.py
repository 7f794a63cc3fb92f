"""What `verify --url` found. It has words of its own, so that nobody takes it for lockstep's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...lockstep.workloads.base import Coverage
from .sensitivity import Sensitivity
from .spread import NOISY_RUNS, SPREAD_FACTOR, LogprobFinding

_NOT_LOCKSTEP = (
    "This is not lockstep: no layer or code was compared, and a smaller fault would pass."
)


@dataclass(frozen=True)
class ServerVerdict:
    server: str = ""
    reference: str = ""
    coverage: Mapping[str, Coverage] = field(default_factory=dict)
    findings: Sequence[LogprobFinding] = ()
    sensitivity: Sensitivity | None = None  # It is measured only if no comparison failed.
    notes: Sequence[str] = ()
    problems: Sequence[str] = ()  # With any of these, the server was not asked.

    @property
    def failures(self) -> list[LogprobFinding]:
        return [finding for finding in self.findings if not finding.distance.ok]

    @property
    def _why_it_proves_nothing(self) -> str | None:
        if not any(each.reached for each in self.coverage.values()):
            return "no workload reached its regime"
        if not (self.sensitivity and self.sensitivity.sees_a_fault):
            return "the reference's own spread hides even an error of 100% in every layer's scales"
        return None

    @property
    def passed(self) -> bool:
        return not self.failures and not self._why_it_proves_nothing

    def _conclusion(self) -> list[str]:
        total = len(self.findings)
        if self.failures:
            head = f"FAILED: {len(self.failures)} of {total} comparisons of log-probabilities."
            return [head, *(f"  {finding}" for finding in self.failures)]
        if why := self._why_it_proves_nothing:
            return [f"INCONCLUSIVE: {why}, so this run proves nothing. Verify without --url."]
        closest = max(self.findings, key=lambda finding: finding.distance.share)
        return [
            f"Closest to its bound: {closest}",
            f"Sensitivity: {self.sensitivity}.",
            f"CONSISTENT: all {total} comparisons of log-probabilities. {_NOT_LOCKSTEP}",
        ]

    def lines(self) -> list[str]:
        if self.problems:
            return [f"FAILED: {problem}" for problem in self.problems]
        lines = [
            f"Server: {self.server}",
            f"Reference: {self.reference}",
            f"Bounds: {SPREAD_FACTOR:g} times the reference's own spread, over {NOISY_RUNS} or "
            "more runs with rounding noise",
        ]
        for title, reached in ("Ran:", True), ("Did not reach its regime:", False):
            own = [f"  {name}: {x}" for name, x in self.coverage.items() if x.reached == reached]
            lines += [title, *own] if own else []
        return [*lines, *(f"Note: {note}" for note in self.notes), *self._conclusion()]
