"""What changed between two runs of the suite."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..errors import RefusedError
from .comparable import assumptions, obstacles
from .schema import CONFIG_TEST, SELECTORS, CheckResult, Outcome, SuiteReport
from .summary import MAIN_PACKAGES

# As a share of the bound. Summing in another order changes an error by less than this.
_NOTABLE_GROWTH = 0.1
_REFERENCE = "ReferencePlatform"


@dataclass(frozen=True)
class Section:
    title: str
    lines: list[str]
    is_regression: bool


def _outcome(report: SuiteReport, name: str) -> str:
    return report.tests[name].outcome if name in report.tests else "absent"


def _with_cause(name: str, result: CheckResult) -> str:
    return f"{name}: {(result.message or '').strip().partition(chr(10))[0]}"


def _new_failures(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    for name, result in new.tests.items():
        before = _outcome(old, name)
        # A new failure is a regression even if the expectations file now lists it.
        if result.outcome in ("failed", "expected") and before not in ("failed", result.outcome):
            yield _with_cause(name, result)


def _selection(report: SuiteReport) -> list[str]:
    return [word for word in report.arguments if word.partition("=")[0] in SELECTORS.values()]


def _renamed(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    """The tests that another release of the suite lacks. An engine case must never get lost."""
    if old.suite == new.suite or _selection(new) not in ([], _selection(old)):
        return
    cases = {result.place.engine for result in new.tests.values() if result.place}
    for name, result in old.tests.items():
        if name not in new.tests and (result.place is None or result.place.engine in cases):
            yield name


def _renamed_by_function(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    by_function: dict[str, list[str]] = {}
    for name in _renamed(old, new):
        by_function.setdefault(name.partition("[")[0], []).append(name)
    for first, *others in by_function.values():
        yield first + f" and {len(others)} more" * bool(others)


def _vanished(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    excused = {CONFIG_TEST, *_renamed(old, new)}
    for name, result in old.tests.items():
        now = _outcome(new, name)
        lost = now == "absent" or (now == "skipped" and new.tests[name].was_needed)
        if result.outcome != "skipped" and lost and name not in excused:
            yield f"{name}: now {now}"


def _unchecked_controls(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    for name, result in new.tests.items():
        if not result.was_needed and _outcome(old, name) in ("failed", "expected"):
            yield name


def _went(old: SuiteReport, new: SuiteReport, before: set[str], now: Outcome) -> Iterator[str]:
    return (name for name in new.having(now) if _outcome(old, name) in before)


def _kernel_changes(old: SuiteReport, new: SuiteReport, *, fallen: bool) -> Iterator[str]:
    cases: dict[str, list[str]] = {}
    for name in sorted(old.engines.keys() & new.engines.keys()):
        for scheme, before in old.engines[name].kernels.items():
            after = new.engines[name].kernels.get(scheme, before)
            if before != after and fallen == ("portable" in set(after) - set(before)):
                change = f"{scheme}: {' + '.join(before)} -> {' + '.join(after)}"
                cases.setdefault(change, []).append(name)
    for change, (first, *others) in cases.items():
        yield f"{change}, in {first}" + f" and {len(others)} more" * bool(others)


def _shrinking_margins(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    before = old.having("passed")
    shares = [
        (result.share or 0.0, before[name].share or 0.0, name)
        for name, result in new.having("passed").items()
        if name in before
    ]
    for now, then, name in sorted(shares, reverse=True):
        if now - then > _NOTABLE_GROWTH:
            yield f"{name}: {then:.0%} -> {now:.0%} of the bound"


def _setting_changes(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    before, after = (
        {"platform": r.platform, "seed": r.seed, "selection": shlex.join(_selection(r)) or "all"}
        | {p: r.versions.get(p) for p in MAIN_PACKAGES}
        for r in (old, new)
    )
    return (f"{key}: {was} -> {after[key]}" for key, was in before.items() if was != after[key])


def _proves_less(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    yield from filter(None, [new.emptiness])
    if old.platform and _REFERENCE not in old.platform and _REFERENCE in (new.platform or ""):
        yield "it fell back to the reference platform"


_SECTIONS: list[tuple[str, Callable[[SuiteReport, SuiteReport], Iterator[str]], bool]] = [
    ("Changed settings", _setting_changes, False),
    ("Taken to be the same", assumptions, False),
    ("The new run proves less", _proves_less, True),
    ("New failures", _new_failures, True),
    ("Cases that vanished", _vanished, True),
    (
        "Tests that this release of brevitas-vllm has renamed or dropped",
        _renamed_by_function,
        False,
    ),
    ("Fell back to the portable kernel", lambda a, b: _kernel_changes(a, b, fallen=True), True),
    ("Changed kernels", lambda a, b: _kernel_changes(a, b, fallen=False), False),
    ("Shrinking margins", _shrinking_margins, False),
    ("Fixes", lambda a, b: _went(a, b, {"failed", "expected"}, "passed"), False),
    ("Controls that failed before, and did not run now", _unchecked_controls, False),
    ("Still failing", lambda a, b: _went(a, b, {"failed"}, "failed"), False),
]


def compare(old: SuiteReport, new: SuiteReport) -> list[Section]:
    """Only the sections that have something to say."""
    if obstacle := next(obstacles(old, new), None):
        raise RefusedError(
            f"These reports cannot be compared: {obstacle}. Make the old report again, with the "
            "command of the new one."
        )
    found = (Section(title, list(find(old, new)), bad) for title, find, bad in _SECTIONS)
    return [section for section in found if section.lines]
