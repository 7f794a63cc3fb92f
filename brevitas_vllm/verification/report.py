"""`brevitas_vllm.Report`."""

from collections import Counter

from .run import LockstepRun

_SHOWN_FAILURES = 5


class Report:
    """What `verify` found. It is true if it `passed`, and prints as a summary."""

    def __init__(self, outcome: LockstepRun) -> None:
        # Only these are kept, so that a report does not hold the model and the recordings.
        self._setting, self._findings = outcome.setting, outcome.findings
        self._notes = list(outcome.notes())
        kernels = {name: k for rank in outcome.run.recordings for name, k in rank.kernels.items()}
        self._kernels = Counter(kernels.values())

    @property
    def failures(self) -> list[str]:
        """One line for each failed comparison, in the model's order: the first is the cause."""
        return [str(finding) for finding in self._findings if not finding.ok]

    @property
    def passed(self) -> bool:
        return bool(self._findings) and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<Report: {len(self.failures)} of {len(self._findings)} comparisons failed>"

    def __str__(self) -> str:
        kernels = ", ".join(f"{name} ({count} layers)" for name, count in self._kernels.items())
        sites = Counter({finding.site: finding.kind for finding in self._findings}.values())
        lines = [
            self._setting,
            f"Kernels: {kernels or 'those of vLLM, since no layer is quantized'}",
            "Sites compared: " + ", ".join(f"{count} {kind}" for kind, count in sites.items()),
            *(f"Note: {note}" for note in self._notes),
        ]
        total = len(self._findings)
        if failures := self.failures:
            lines.append(f"FAILED: {len(failures)} of {total} comparisons. The first ones:")
            lines += [f"  {failure}" for failure in failures[:_SHOWN_FAILURES]]
        else:
            closest = max(self._findings, key=lambda finding: finding.distance.share)
            lines += [f"Closest to its bound: {closest}", f"PASSED: all {total} comparisons."]
        return "\n".join(lines)
