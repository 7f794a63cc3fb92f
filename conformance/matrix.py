"""The tables that end a run, and the rule that a run which proved nothing fails."""

import shlex
from collections import Counter, defaultdict
from typing import Any

import pytest

_MARKS = {"failed": "FAIL", "passed": "ok", "skipped": "skip"}
_COLUMNS = 12
_REPEATED_OPTIONS = "seed", "examples"


def repeat_command(item: pytest.Item) -> str:
    option = item.config.getoption
    words = ["nox", "-s", "conformance", "--", "-k", item.name, *["--full"] * option("full")]
    words += [f"--{name}={option(name)}" for name in _REPEATED_OPTIONS if option(name)]
    words += [f"--engine-arg={argument}" for argument in option("engine_arg")]
    return shlex.join(words)


def _cell(item: pytest.Item) -> list[str] | None:
    """Table, row and column. An engine case is a test with a `case` parameter."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if "case" not in parameters:
        return None
    row = parameters.get("handler") or item.name.partition("[")[0].removeprefix("test_")
    return [parameters["case"].table, row, parameters["case"].engine]


def _mark(outcomes: Counter[str]) -> str:
    worst = next((outcome for outcome in _MARKS if outcomes[outcome]), None)
    if worst is None:
        return "."
    return _MARKS[worst] if outcomes.total() == 1 else f"{outcomes[worst]} {_MARKS[worst]}"


def _table(title: str, cells: dict[str, dict[str, Counter[str]]]) -> list[str]:
    columns = sorted({column for row in cells.values() for column in row})
    lines = []
    for first in range(0, len(columns), _COLUMNS):
        shown = columns[first : first + _COLUMNS]
        header = zip((title, "", ""), *(column.split("-") for column in shown), strict=True)
        rows = [*header, *((name, *(_mark(row[c]) for c in shown)) for name, row in cells.items())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return lines


class Matrix:
    """A pytest plugin. What it needs travels on the reports, so it also works under xdist."""

    def __init__(self) -> None:
        self.platform: str | None = None
        self._tables: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(Counter)))
        self._ran: Counter[bool] = Counter()  # by whether it is an engine case

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Any:
        report = yield
        report.cell, report.platform = _cell(item), self.platform
        if report.failed:
            report.sections.append(("To repeat it", repeat_command(item)))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.platform = getattr(report, "platform", None) or self.platform
        if report.when == "call" or not report.passed:
            cell = getattr(report, "cell", None)
            self._ran[bool(cell)] += not report.skipped
            if cell:
                self._tables[cell[0]][cell[1]][cell[2]][report.outcome] += 1

    def _proved_nothing(self, config: pytest.Config) -> bool:
        ran = self._ran[True] if self._tables else self._ran[False]
        return not (ran or config.option.collectonly)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and self._proved_nothing(session.config):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        terminalreporter.section("conformance")
        lines = [self.platform] if self.platform else []
        for title, cells in self._tables.items():
            lines += _table(title, cells)
            if any(outcomes["failed"] for outcomes in cells.get("control", {}).values()):
                lines += ["The control is not quantized: where it fails, suspect the platform."]
        if self._proved_nothing(config):
            lines += ["", "FAILED: no case ran, so this run proves nothing."]
        for line in lines:
            terminalreporter.write_line(line)
