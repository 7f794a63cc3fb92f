"""`brevitas_vllm.Report`."""

from collections import Counter
from collections.abc import Sequence

from ..lockstep.workloads import WORKLOADS
from .outcome import LockstepRun

_SHOWN_FAILURES = 5


class Report:
    """What `verify` found. It is true if it `passed`, and prints as a summary."""

    def __init__(self, outcome: LockstepRun, notes: Sequence[str] = ()) -> None:
        # Only these are kept, so that a report does not hold the model and the recordings.
        self._setting = f"Engine: {outcome.engine}\nReference: {outcome.reference.description}"
        self._findings, self._coverage = outcome.findings, outcome.coverage
        self._problems = outcome.problems
        self._notes = [*notes, *outcome.notes()]
        ranks = (rank for run in outcome.runs.values() for rank in run.recordings)
        self._kernels = Counter({n: k for rank in ranks for n, k in rank.kernels.items()}.values())

    @property
    def failures(self) -> list[str]:
        """One line for each failed comparison. The first of each workload is the cause."""
        return [*self._problems, *(str(each) for each in self._findings if not each.ok)]

    @property
    def compared(self) -> list[str]:
        """The workloads that reached their regime."""
        return [name for name, each in self._coverage.items() if each.reached and name in WORKLOADS]

    @property
    def passed(self) -> bool:
        return bool(self.compared) and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if self._problems:
            return f"<Report: {self._problems[0]}>"
        return f"<Report: {len(self.failures)} of {len(self._findings)} comparisons failed>"

    def _workload_lines(self) -> list[str]:
        reached = {name: each for name, each in self._coverage.items() if each.reached}
        others = dict.fromkeys(WORKLOADS, "it was not chosen") | dict(self._coverage)
        lines = ["Compared:"] * bool(reached) + [f"  {n}: {each}" for n, each in reached.items()]
        left = [f"  {name}: {why}" for name, why in others.items() if name not in reached]
        return lines + ["Not compared:"] * bool(left) + left

    def _verdict_lines(self) -> list[str]:
        total = len(self._findings)
        if failures := [finding for finding in self._findings if not finding.ok]:
            firsts = {finding.workload: finding for finding in reversed(failures)}.values()
            # Show the cause in each workload, and fill up with what follows from the first.
            more = [each for each in failures if each not in firsts][
                : max(0, _SHOWN_FAILURES - len(firsts))
            ]
            lines = [f"  {each}" for each in failures if each in (*firsts, *more)]
            return [f"FAILED: {len(failures)} of {total} comparisons. The first ones:", *lines]
        if not self.compared:
            return ["FAILED: no workload reached its regime, so this run proves nothing."]
        closest = max(self._findings, key=lambda finding: finding.distance.share)
        verdict = f"PASSED: all {total} comparisons. Workloads: {', '.join(self.compared)}."
        return [f"Closest to its bound: {closest}", verdict]

    def __str__(self) -> str:
        if self._problems:
            return "\n".join(f"FAILED: {problem}" for problem in self._problems)
        kernels = ", ".join(f"{name} ({count} layers)" for name, count in self._kernels.items())
        sites = Counter({finding.site: finding.kind for finding in self._findings}.values())
        return "\n".join(
            [
                self._setting,
                f"Kernels: {kernels or 'those of vLLM, since no layer is quantized'}",
                "Sites compared: " + ", ".join(f"{count} {kind}" for kind, count in sites.items()),
                *self._workload_lines(),
                *(f"Note: {note}" for note in self._notes),
                *self._verdict_lines(),
            ]
        )
