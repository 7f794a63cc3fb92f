"""The tables that end a run in the terminal."""

from collections import defaultdict
from collections.abc import Iterator

from ..utils.text import aligned
from .schema import CheckResult, SuiteReport
from .summary import worst

_MARKS = {"failed": "FAIL", "expected": "xfail", "passed": "ok", "skipped": "skip"}
_COLUMNS = 12
_Cells = dict[str, dict[tuple[str, str, str], list[CheckResult]]]


def _mark(results: list[CheckResult]) -> str:
    if (outcome := worst(results)) is None:
        return "."
    count = sum(result.outcome == outcome for result in results)
    return _MARKS[outcome] if len(results) == 1 else f"{count} {_MARKS[outcome]}"


def _table(title: str, cells: _Cells) -> Iterator[str]:
    columns = sorted({column for row in cells.values() for column in row})
    for first in range(0, len(columns), _COLUMNS):
        shown = columns[first : first + _COLUMNS]
        header = zip((title, "", ""), *shown, strict=True)
        marks = ((name, *(_mark(row[c]) for c in shown)) for name, row in cells.items())
        yield from ["", *aligned([*header, *marks])]


def lines(report: SuiteReport) -> Iterator[str]:
    tables: dict[str, _Cells] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for result in report.tests.values():
        if (at := result.place) and result.was_needed:
            tables[at.table][at.check][at.architecture, at.dtype, at.layout].append(result)
    for title, cells in sorted(tables.items()):
        yield from _table(title, cells)
    if any(r.place and r.place.table == "control" for r in report.having("failed").values()):
        yield from ["", "The control is not quantized: where it fails, suspect the platform."]
    yield from ["", *report.stale, *filter(None, [report.platform]), report.verdict]
