"""Writes what `verify` found as a report of the suite's format, so that `compare` reads it too."""

import time
from datetime import UTC, datetime
from pathlib import Path

from ..checkpoint.dtypes import SHORT_NAMES, dtype_name
from ..lockstep.workloads import WORKLOADS
from ..reports import pages
from ..reports.schema import (
    CONFIG_TEST,
    CheckResult,
    MatrixCell,
    SuiteReport,
    Verified,
    installed_versions,
)
from ..utils.engine_args import engine_arg_words
from .blocks import renumbered
from .describe import describe, op_results
from .flags import Flags
from .outcome import LockstepRun
from .report import Report

_SHOWN_FAILURES = 8


def _result(outcome: LockstepRun, name: str, place: MatrixCell) -> CheckResult:
    findings = [renumbered(each, outcome.blocks) for each in outcome.findings_of(name)]
    share = max((finding.distance.share for finding in findings), default=None)
    if failures := [finding for finding in findings if not finding.ok]:
        message = "\n".join(map(str, failures[:_SHOWN_FAILURES]))
        details = {"cause": "values", "layer": failures[0].place, "message": message}
        return CheckResult.model_validate(
            {"outcome": "failed", "place": place, "share": share, **details}
        )
    if not outcome.coverage[name].reached:
        return CheckResult(outcome="skipped", place=place, reason=str(outcome.coverage[name]))
    return CheckResult(outcome="passed", place=place, share=share)


def _verified(checkpoint: str, outcome: LockstepRun, result: Report) -> Verified:
    coverage = result.coverage.items()
    gaps = [f"{name}: {gap}" for name, each in coverage for gap in each.gaps if each.reached]
    left_out = [f"{name}: {each}" for name, each in coverage if not each.reached]
    return Verified(
        checkpoint=checkpoint,
        passed=result.passed,
        verdict=result.verdict,
        setting=dict(result.setting),
        sensitivity=str(result.sensitivity) if result.passed and result.sensitivity else None,
        covered={name: each.summary for name, each in coverage if each.reached},
        not_covered=[*result.notes, *gaps, *left_out],
        ops=op_results(outcome.users_findings),
    )


class ReportWriter:
    def __init__(self, folder: Path, checkpoint: str, seed: int) -> None:
        self._folder, self._checkpoint, self._seed = folder, checkpoint, seed
        self._date, self._start = datetime.now(UTC), time.monotonic()
        pages.FILES.prepare(folder)

    def write(self, outcome: LockstepRun, platform: str, flags: Flags, result: Report) -> None:
        """Each workload is one test."""
        model = outcome.reference.model
        dtype = SHORT_NAMES[dtype_name(model.dtype)]
        case = {"table": "checkpoint", "architecture": model.config.model_type, "dtype": dtype}
        case["layout"] = f"tp{flags.tp}"
        engine = "-".join(case.values())
        arguments = ["verify", self._checkpoint, f"--tp={flags.tp}", f"--dtype={dtype}"]
        arguments += [f"--config={flags.config.path}"] if flags.config else []
        arguments += [f"--lora={each.request.folder}" for each in outcome.reference.adapters]
        arguments += [f"--blocks={','.join(map(str, outcome.blocks))}"] if outcome.blocks else []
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
            notes=[f"Engine: {outcome.engine}.", *result.notes],
            verified=_verified(self._checkpoint, outcome, result),
        )
        pages.write(report, self._folder)
