"""Finds which departures an engine makes in a layer of another method, and its rule for scales.

Such an engine shows no codes. So the reference computes each variant, and the bounds are applied
to the one that is closest to the engine's output.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations

import torch

from ...methods.activations import LIBRARY, Rule
from ...numerics.bounds import Distance
from ...numerics.method_bounds import is_only_rounding
from ..findings import Finding

# With this departure, there is no scale that a rule could be about.
_FLOAT_ACTIVATIONS = "float-activations"


@dataclass(frozen=True)
class Variant:
    """The default is the checkpoint as its library computes it."""

    departures: frozenset[str] = frozenset()
    rule: Rule = LIBRARY

    def without(self, name: str) -> "Variant":
        return replace(self, departures=self.departures - {name})


# The mean of the squares of the rows' relative errors.
ErrorOf = Callable[[Variant], float]


def _variants(departures: Collection[str], rules: Sequence[Rule]) -> Iterator[Variant]:
    """Each departure changes an expert's inner codes, so only the right set of them comes close."""
    for size in range(len(departures) + 1):
        for names in map(frozenset, combinations(departures, size)):
            has_scales = rules and _FLOAT_ACTIVATIONS not in names
            yield from (Variant(names, rule) for rule in (rules if has_scales else [LIBRARY]))


def _simplified(error_of: ErrorOf, best: Variant, rules: Sequence[Rule]) -> Variant:
    """Keeps a departure or a rule only if it explains more of the error than all else does."""
    limit = 2 * error_of(best)
    for name in sorted(best.departures):
        best = best.without(name) if error_of(best.without(name)) <= limit else best
    simpler = (replace(best, rule=rule) for rule in rules)
    return next((each for each in simpler if error_of(each) <= limit), best)


def compare_closest(
    error_of: ErrorOf,
    compare: Callable[[Variant], list[Finding]],
    departures: Collection[str],
    rules: Sequence[Rule],
    accepted: Collection[str],
    dtype: torch.dtype,
) -> list[Finding]:
    """The findings of the variant that fits, and a failure for each departure not accepted."""
    error_of, compare = cache(error_of), cache(compare)

    def candidates() -> Iterator[Variant]:
        if is_only_rounding(error_of(Variant()), dtype):
            yield Variant()
        best = min(_variants(departures, rules), key=error_of)
        yield from (_simplified(error_of, best, rules), best)

    found = next((each for each in candidates() if all(x.ok for x in compare(each))), None)
    if found is None:
        # A fault can look a little like a departure, so a layer that fails is said to have none.
        return compare(list(candidates())[-2])
    errors = {name: error_of(found.without(name)) ** 0.5 for name in sorted(found.departures)}
    rule = found.rule.name if rules and _FLOAT_ACTIVATIONS not in errors else ""
    first, *rest = compare(found)
    failures = (first.as_departure(x, Distance(errors[x], 0)) for x in errors if x not in accepted)
    return [replace(first, departures=errors, rule=rule), *rest, *failures]
