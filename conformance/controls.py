"""Decides which controls run. A control is the engine of a case again, on the float model.

It tells whether a failure is the platform's or the plugin's, so it is needed only after a failure.
"""

from typing import Any

import pytest

from brevitas_vllm.reports.schema import CONTROL_NOT_NEEDED

from .cases import CONTROL, Case, case_of
from .expectations import Expectations


class Controls:
    """A pytest plugin. A control comes after its quantized cases, and in the same process."""

    def __init__(self, option: Any, expectations: Expectations) -> None:
        self._expectations = expectations
        self._run_all = option.full or option.controls
        # For each control, whether every test of its quantized cases has passed so far.
        self._passed: dict[Case, bool] = {}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Any:
        report = yield
        case = case_of(item)
        if case and case.table != CONTROL and (report.when == "call" or report.failed):
            self._passed[case.control] = self._passed.get(case.control, True) and not report.failed
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._run_all or not item.name.startswith("test_control["):
            return
        # A control that is known to fail still runs, so that the user learns when it is fixed.
        is_listed = any(entry.matches(item.name) for entry in self._expectations.expect)
        # If none of its quantized cases ran, the control is all that can test this layout.
        if self._passed.get(case_of(item)) and not is_listed:
            pytest.skip(f"{CONTROL_NOT_NEEDED}; --controls runs it")
