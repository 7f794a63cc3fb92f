"""`brevitas_vllm.Report`: the result of `verify`, with --url too, and the rule for passing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..lockstep.workloads import WORKLOADS
from ..lockstep.workloads.base import Coverage
from ..numerics.bounds import Distance

_SHOWN_FAILURES = 5


class Comparison(Protocol):
    @property
    def workload(self) -> str: ...
    @property
    def distance(self) -> Distance: ...


@dataclass(frozen=True)
class Wording:
    """A server's verdict has words of its own, so that nobody takes it for lockstep's."""

    passed: str = "PASSED"
    proves_nothing: str = "FAILED"
    comparisons: str = "comparisons"
    caveat: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    """What `verify` found. It is true if it `passed`, and prints as a summary."""

    setting: Mapping[str, str] = field(default_factory=dict)  # what was compared with what
    coverage: Mapping[str, Coverage] = field(default_factory=dict)
    findings: Sequence[Comparison] = ()
    notes: Sequence[str] = ()  # what a pass does not cover
    sensitivity: object = None  # It prints as the smallest fault that would have failed.
    problems: Sequence[str] = ()  # These fail it without any comparison, as an edited config does.
    blindness: str = ""  # why no comparison could have failed, if that is so
    wording: Wording = Wording()

    @property
    def failed(self) -> list[Comparison]:
        return [each for each in self.findings if not each.distance.ok]

    @property
    def failures(self) -> list[str]:
        """One line for each failed comparison. The first of each workload is the cause."""
        return [*self.problems, *map(str, self.failed)]

    @property
    def compared(self) -> list[str]:
        """The workloads that reached their regime."""
        return [name for name, each in self.coverage.items() if each.reached and name in WORKLOADS]

    @property
    def _emptiness(self) -> str:
        return self.blindness if self.compared else "no workload reached its regime"

    @property
    def passed(self) -> bool:
        return not (self.failures or self._emptiness)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}>"

    @property
    def verdict(self) -> str:
        words = self.wording
        total = f"{len(self.findings)} {words.comparisons}"
        if self.problems:
            return f"FAILED: {' '.join(self.problems)}"
        if self.failed:
            return f"FAILED: {len(self.failed)} of {total}."
        if self._emptiness:
            return f"{words.proves_nothing}: {self._emptiness}, so this run proves nothing."
        workloads = f"Workloads: {', '.join(self.compared)}."
        return f"{words.passed}: all {total}. {workloads} {words.caveat}".strip()

    def _coverage_lines(self) -> list[str]:
        reached = {name: each for name, each in self.coverage.items() if each.reached}
        lines = ["Compared:"] * bool(reached) + [f"  {n}: {each}" for n, each in reached.items()]
        by_reason: dict[str, list[str]] = {}
        for name, each in self.coverage.items():
            if not each.reached:
                by_reason.setdefault(str(each), []).append(name)
        left = [f"  {', '.join(names)}: {why}" for why, names in by_reason.items()]
        return lines + ["Not compared:"] * bool(left) + left

    def _conclusion(self) -> list[str]:
        if failed := self.failed:
            # Show the cause in each workload, and fill up with what follows from the first.
            firsts = {each.workload: at for at, each in reversed(list(enumerate(failed)))}.values()
            more = [at for at in range(len(failed)) if at not in firsts]
            shown = sorted([*firsts, *more[: max(0, _SHOWN_FAILURES - len(firsts))]])
            return [f"{self.verdict} The first ones:", *(f"  {failed[at]}" for at in shown)]
        if self._emptiness:
            return [self.verdict]
        closest = max(self.findings, key=lambda finding: finding.distance.share)
        sensitivity = [f"Sensitivity: {self.sensitivity}."] if self.sensitivity else []
        return [f"Closest to its bound: {closest}", *sensitivity, self.verdict]

    def lines(self) -> list[str]:
        if self.problems:
            return [self.verdict]
        return [
            *(f"{name}: {value}" for name, value in self.setting.items()),
            *self._coverage_lines(),
            *(f"Note: {note}" for note in self.notes),
            *self._conclusion(),
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines())
