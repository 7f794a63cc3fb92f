"""Writes what `verify` found as a report of the suite's format, so that `compare` reads it too."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from ..checkpoint.dtypes import SHORT_NAMES, dtype_name
from ..lockstep.workloads import WORKLOADS
from ..reports import pages
from ..reports.schema import CONFIG_TEST, CheckResult, MatrixCell, SuiteReport, installed_versions
from ..utils.engine_args import engine_arg_words
from .describe import describe
from .flags import Flags
from .outcome import LockstepRun

_SHOWN_FAILURES = 8


def _result(outcome: LockstepRun, name: str, place: MatrixCell) -> CheckResult:
    findings = outcome.findings_of(name)
    share = max((finding.distance.share for finding in findings), default=None)
    if failures := [finding for finding in findings if not finding.ok]:
        message = "\n".join(map(str, failures[:_SHOWN_FAILURES]))
        details = {"cause": "values", "layer": failures[0].site, "message": message}
        return CheckResult.model_validate(
            {"outcome": "failed", "place": place, "share": share, **details}
        )
    if not outcome.coverage[name].reached:
        return CheckResult(outcome="skipped", place=place, reason=str(outcome.coverage[name]))
    return CheckResult(outcome="passed", place=place, share=share)


class ReportWriter:
    def __init__(self, folder: Path, checkpoint: str, seed: int) -> None:
        self._folder, self._checkpoint, self._seed = folder, checkpoint, seed
        self._date, self._start = datetime.now(UTC), time.monotonic()
        pages.FILES.prepare(folder)

    def write(
        self, outcome: LockstepRun, platform: str, flags: Flags, notes: Sequence[str]
    ) -> None:
        """Each workload is one test."""
        model = outcome.reference.model
        dtype = SHORT_NAMES[dtype_name(model.dtype)]
        case = {"table": "checkpoint", "architecture": model.config.model_type, "dtype": dtype}
        case["layout"] = f"tp{flags.tp}"
        engine = "-".join(case.values())
        arguments = ["verify", self._checkpoint, f"--tp={flags.tp}", f"--dtype={dtype}"]
        arguments += [f"--config={flags.config.path}"] if flags.config else []
        arguments += [f"--lora={each.request.folder}" for each in outcome.reference.adapters]
        arguments += engine_arg_words(flags.given_args)
        tests = {
            f"verify[{name}]": _result(outcome, name, MatrixCell(**case, check=name, engine=engine))
            for name in outcome.coverage
        }
        if outcome.problems:
            tests[CONFIG_TEST] = CheckResult(
                outcome="failed",
                place=MatrixCell(**case, check="config", engine=engine),
                cause="refusal",
                message="\n".join(outcome.problems),
            )
        report = SuiteReport(
            date=self._date.isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - self._start, 1),
            seed=self._seed,
            arguments=arguments + [f"--workload={n}" for n in outcome.coverage if n in WORKLOADS],
            platform=platform,
            versions=installed_versions(),
            finished=True,
            tests=tests,
            engines={engine: describe(outcome, {})},
            workloads=list(WORKLOADS),
            notes=[f"Engine: {outcome.engine}.", *notes, *outcome.notes()],
        )
        pages.write(report, self._folder)
