"""Finds how an engine reads a layer of another method: its departures, and its rule for scales.

Such an engine shows no codes, so each candidate is computed, and the closest one is held to the
bounds. A departure is named only if it explains more of the error than all else does.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

from ...methods.activations import LIBRARY, Rule
from ...numerics.bounds import Distance
from ..findings import Finding

_NO_CODES = "float-activations"


@dataclass(frozen=True)
class Reading:
    departures: frozenset[str] = frozenset()
    rule: Rule = LIBRARY

    def toggled(self, name: str) -> "Reading":
        return replace(self, departures=self.departures ^ {name})


# The mean of the squares of the rows' relative errors.
ErrorOf = Callable[[Reading], float]
Compare = Callable[[Reading], list[Finding]]


def _closest(error_of: ErrorOf, departures: Collection[str], rules: Sequence[Rule]) -> Reading:
    """Each departure changes an expert's inner codes, so only all of them together come close."""
    sizes = range(len(departures) + 1)
    subsets = [frozenset(each) for size in sizes for each in combinations(departures, size)]
    closest = (
        min((Reading(own, rule) for rule in rules or [LIBRARY]), key=error_of)
        if _NO_CODES not in own
        else Reading(own)
        for own in subsets
    )
    return min(closest, key=error_of)


def _simplified(error_of: ErrorOf, best: Reading, rules: Sequence[Rule]) -> Reading:
    limit = 2 * error_of(best)
    for name in sorted(best.departures):
        best = best.toggled(name) if error_of(best.toggled(name)) <= limit else best
    simpler = (replace(best, rule=rule) for rule in rules)
    return next((each for each in simpler if error_of(each) <= limit), best)


def _passes(findings: Sequence[Finding]) -> bool:
    return all(each.ok for each in findings)


def compare_readings(
    error_of: ErrorOf,
    compare: Compare,
    departures: Collection[str],
    rules: Sequence[Rule],
    accepted: Collection[str],
    *,
    is_tight: bool,
) -> Iterator[Finding]:
    """The findings of the reading that fits, and a failure for each departure not accepted.

    If the bound `is_tight`, no departure can hide in it, and so a layer that passes has none.
    """
    error_of, compare, best = cache(error_of), cache(compare), Reading()
    if not (is_tight and _passes(compare(best))):
        best = _closest(error_of, departures, rules)
    findings = compare(reading := _simplified(error_of, best, rules))
    if not _passes(findings) and reading != best and _passes(others := compare(best)):
        reading, findings = best, others
    errors = {name: error_of(reading.toggled(name)) ** 0.5 for name in sorted(reading.departures)}
    # A fault can look a little like a departure, so a layer that fails is said to have none.
    errors = errors if _passes(findings) else {}
    has_rule = rules and _passes(findings) and _NO_CODES not in errors
    first, *rest = findings
    yield from (replace(first, departures=errors, rule=reading.rule.name * bool(has_rule)), *rest)
    for name in (name for name in errors if name not in accepted):
        yield first.as_departure(name, Distance(errors[name], 0))
