"""What `--compare` reports: a kernel that has become slower, has gone, or is no longer chosen."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

from .cases import LLAMA_CPP
from .history import Run, Subject, Timing

# A case is slower if it is both this much slower, relative to float, and this unlikely to be so by
# chance.
LARGE, SIGNIFICANT = 1.17, 0.05


@dataclass(frozen=True)
class Change:
    case: str
    kind: Literal["slower", "gone", "no longer chosen"]
    detail: str
    is_regression: bool = True

    def __str__(self) -> str:
        return f"{'REGRESSION' if self.is_regression else 'Note'}: {self.case} {self.detail}"


def _chance(before: list[float], after: list[float]) -> float:
    """The Mann-Whitney p-value: the chance that noise puts `after` this far below `before`."""
    pairs = len(before) * len(after)
    lower = sum((b > a) + (b == a) / 2 for b in before for a in after)
    deviation = math.sqrt(pairs * (len(before) + len(after) + 1) / 12)
    return NormalDist(pairs / 2, deviation).cdf(pairs - lower + 0.5)


def slowdown(before: Timing, after: Timing) -> float:
    return min(before.speed / after.speed, before.best_speed / after.best_speed)


def is_slower(before: Timing, after: Timing) -> bool:
    return slowdown(before, after) > LARGE and _chance(before.speeds, after.speeds) < SIGNIFICANT


def _successor(old: Subject, new: Subject, after: Run) -> str | None:
    """If the kernel of `old` is no longer chosen, what is."""
    if not old.chosen or new.chosen is None or (new.chosen and new.kernel == old.kernel):
        return None
    rivals = (x.subject for x in after.results.values() if x.subject.is_rival_of(new))
    return next((x.kernel for x in (new, *rivals) if x.chosen), "another kernel")


def changes(before: Run, after: Run, deselected: Collection[str]) -> Iterator[Change]:
    results = after.results
    for case, old in before.timings.items():
        if (new := results.get(case)) is None:
            if case not in deselected:
                # No engine uses llama.cpp, so a machine may lack it.
                is_needed = not old.subject.kind.startswith(LLAMA_CPP)
                yield Change(case, "gone", "has gone missing", is_needed)
            continue
        if not isinstance(new, Timing):
            yield Change(case, "gone", f"has gone; its verdict is now: {new.verdict}")
        elif is_slower(old, new):
            speeds = f"speed over float: {old.speed:.2f} then, {new.speed:.2f} now"
            detail = f"takes {slowdown(old, new):.2f} times as long; {speeds}"
            # A peer that no engine would use costs a user nothing.
            yield Change(case, "slower", detail, new.ours or bool(new.subject.chosen))
        if successor := _successor(old.subject, new.subject, after):
            detail = f"no longer chooses {old.subject.kernel}, but {successor}"
            yield Change(case, "no longer chosen", detail)
