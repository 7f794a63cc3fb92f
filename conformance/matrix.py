"""The table that ends a run, and the rule that a run which proved nothing fails."""

import shlex
from typing import Any

import pytest

_MARKS = {"passed": "ok", "failed": "FAIL", "skipped": "skip"}


def repeat_command(item: pytest.Item) -> str:
    words = ["nox", "-s", "conformance", "--", "-k", item.name]
    words.append(f"--seed={item.config.getoption('seed')}")
    words += [f"--engine-arg={argument}" for argument in item.config.getoption("engine_arg")]
    return shlex.join(words)


class Matrix:
    """A pytest plugin. An engine case is a test with a `case` parameter."""

    def __init__(self) -> None:
        self.platform: str | None = None
        self._cells: dict[str, dict[str, str]] = {}
        self._selected_engine_cases = False
        self._ran_anything = False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected_engine_cases = any(map(_cell, session.items))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Any:
        report = yield
        if report.failed:
            report.sections.append(("To repeat it", repeat_command(item)))
        self._ran_anything |= report.when == "call" and not report.skipped
        if (cell := _cell(item)) and (report.when == "call" or not report.passed):
            self._cells.setdefault(cell[0], {})[cell[1]] = _MARKS[report.outcome]
        return report

    def _proved_nothing(self, config: pytest.Config) -> bool:
        if config.option.collectonly:
            return False
        marks = {mark for row in self._cells.values() for mark in row.values()}
        return not self._ran_anything or (self._selected_engine_cases and marks <= {"skip"})

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and self._proved_nothing(session.config):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _lines(self) -> list[str]:
        columns = list(dict.fromkeys(column for row in self._cells.values() for column in row))
        header = zip(*(column.split("-") for column in columns), strict=True)
        rows = [["", *words] for words in header]
        rows += [[name, *(row.get(c, ".") for c in columns)] for name, row in self._cells.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        terminalreporter.section("conformance")
        lines = [self.platform, "", *self._lines()] if self.platform else []
        if "FAIL" in self._cells.get("control", {}).values():
            lines += ["", "The control is not quantized: where it fails, suspect the platform."]
        if self._proved_nothing(config):
            lines += ["", "FAILED: no case ran, so this run proves nothing."]
        for line in lines:
            terminalreporter.write_line(line)


def _cell(item: pytest.Item) -> tuple[str, str] | None:
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if "case" not in parameters:
        return None
    row = parameters.get("handler") or item.name.partition("[")[0].removeprefix("test_")
    return row, str(parameters["case"])
