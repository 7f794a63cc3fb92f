"""The pytest plugin that turns a run into a report, and gives the verdict."""

import hashlib
import shlex
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

from brevitas_vllm.errors import EngineError, RefusedError
from brevitas_vllm.lockstep.workloads import SEEDED_WORKLOADS
from brevitas_vllm.reports import pages, terminal
from brevitas_vllm.reports.schema import (
    SELECTORS,
    Cause,
    CheckResult,
    EngineSummary,
    MatrixCell,
    SuiteReport,
    installed_versions,
)
from brevitas_vllm.utils.secrets import hidden
from brevitas_vllm.utils.text import printable

from .cases import case_of
from .expectations import Expectations
from .options import to_repeat
from .sharding import keep_shard


class MismatchError(AssertionError):
    """A value is out of its bounds, or vLLM is not as the plugin needs it."""


# For these exceptions the message is enough. Any other keeps its traceback.
_CAUSES: dict[type[Exception], Cause] = {
    MismatchError: "values",
    RefusedError: "refusal",
    EngineError: "engine",
}
_NO_MATCH = (
    "\nFAILED: no test matches. `--collect-only -q` lists the tests. A case's name has the dtype "
    "and the TP size that --dtype and --tp give it."
)
# What a test has to add to its result.
MEASURED = pytest.StashKey[dict[str, Any]]()


def _suite_digest() -> str:
    """Of the source that decides which tests there are. The version may stay when that changes."""
    digest = hashlib.sha256()
    for package in "brevitas_vllm", "brevitas_vllm_fixtures", __package__:
        for file in sorted(Path(import_module(package).__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _place(item: Any) -> MatrixCell | None:
    if (case := case_of(item)) is None:
        return None
    params = item.callspec.params
    check = params.get("handler", params.get("workload", item.originalname.removeprefix("test_")))
    return MatrixCell(
        table=case.table,
        architecture=case.architecture,
        dtype=case.dtype,
        layout=case.layout,
        check=check,
        engine=str(case),
    )


def _failure(item: pytest.Item, report: Any, error: BaseException | None) -> dict[str, Any]:
    cause = next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), None)
    if cause:
        report.longrepr = printable(str(error))
    words = ["brevitas-vllm", "conformance", "-k", item.name, *to_repeat(item.config.option)]
    report.sections.append(("To repeat it", shlex.join(words)))
    message = str(error) if cause else f"{type(error).__name__}: {error}\n\n{report.longreprtext}"
    return {"cause": cause or "error", "message": hidden(message), "repeat": shlex.join(words)}


class Results:
    """It attaches its data to pytest's reports, so that it also works under xdist."""

    def __init__(self, config: pytest.Config, expectations: Expectations) -> None:
        self._config, self._expectations = config, expectations
        self._date, self._start = datetime.now(UTC), time.monotonic()
        self._tests: dict[str, CheckResult] = {}
        self._engines: dict[str, EngineSummary] = {}
        self._report: SuiteReport | None = None
        self._names: list[str] = []
        # Fields of the report. Under xdist, only the processes that run the tests collect them.
        self._collection: dict[str, Any] = {"deselected": 0, "stale": [], "shard": None}
        self._seconds = 0.0  # of the current test, with its setup
        self._is_written = False
        self.platform: str | None = None
        self.new_engines: dict[str, EngineSummary] = {}

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._collection["deselected"] += len(items)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._names.append(item.name)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self._collection["stale"] = list(self._expectations.unmatched(self._names))
        if shard := self._config.option.shard:
            self._collection["shard"] = keep_shard(items, *shard).model_dump()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if reason := self._expectations.reason_to_skip(item.name):
            pytest.skip(reason)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Any:
        report = yield
        fields = {"outcome": report.outcome, "place": _place(item), **item.stash.get(MEASURED, {})}
        if report.skipped:
            fields["reason"] = str(call.excinfo.value)
        elif report.failed:
            fields |= _failure(item, report, call.excinfo.value)
            if reason := self._expectations.reason_to_fail(item.name, fields["message"]):
                report.outcome, report.wasxfail = "skipped", reason
                fields |= {"outcome": "expected", "reason": reason}
        self._seconds = report.duration + self._seconds * (report.when != "setup")
        fields["seconds"] = round(self._seconds, 3)
        report.test, report.conformance = item.name, CheckResult(**fields).model_dump()
        report.engines = {name: engine.model_dump() for name, engine in self.new_engines.items()}
        report.platform, self.new_engines = self.platform, {}
        report.collection = self._collection
        return report

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not hasattr(report, "conformance"):  # from xdist, for a process that died
            name = report.nodeid.partition("::")[2].partition("@")[0]
            self._tests[name] = CheckResult(
                outcome="failed", cause="error", message=report.longreprtext
            )
            return
        self.platform, self._collection = report.platform or self.platform, report.collection
        self._engines |= {name: EngineSummary(**fields) for name, fields in report.engines.items()}
        if report.when == "call" or not report.passed:
            self._tests[report.test] = result = CheckResult(**report.conformance)
            printer = self._config.pluginmanager.get_plugin("terminalreporter")
            # The run takes minutes more, and this may be all that its user needs to know.
            if printer and report.failed and report.test.startswith("test_contract"):
                printer.write(f"\nBroken contract, {report.test}: {result.message}\n", red=True)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config, option = self._config, self._config.option
        if option.collectonly or hasattr(config, "workerinput"):
            return
        if option.shard and not session.testscollected:
            print("\nThis shard has no test. Divide the run into fewer shards.")
            return
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            print(_NO_MATCH)
            return
        chosen = ((flag, getattr(option, name)) for name, flag in SELECTORS.items())
        selection = [f"{flag}={value}" for flag, value in chosen if value]
        ended = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._report = SuiteReport(
            date=self._date.isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - self._start, 1),
            seed=option.seed,
            arguments=to_repeat(option) + selection,
            platform=self.platform,
            versions=installed_versions(),
            finished=ended and len(self._tests) >= session.testscollected,
            stale=[*self._expectations.passing(self._tests), *self._collection["stale"]],
            tests=dict(sorted(self._tests.items())),
            engines=dict(sorted(self._engines.items())),
            deselected=self._collection["deselected"],
            shard=self._collection["shard"],
            suite=_suite_digest(),
            workloads=list(SEEDED_WORKLOADS),
        )
        if session.exitstatus == pytest.ExitCode.OK and self._report.problem:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        # A run that stopped before it found anything is no successor to a whole report.
        has_news = self._report.finished or self._report.having("failed")
        if option.report and (has_news or not pages.FILES.record(option.report).exists()):
            pages.write(self._report, option.report)
            self._is_written = True

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report:
            terminalreporter.section("conformance")
            for line in terminal.lines(self._report):
                terminalreporter.write_line(printable(hidden(line)))
            if folder := self._config.option.report:
                which = "The report is" if self._is_written else "An earlier run's report is still"
                terminalreporter.write_line(f"{which} in {folder / 'report.html'}")
