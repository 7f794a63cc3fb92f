"""The smallest fault that a run would have caught, from the errors and bounds that it measured."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from .findings import Finding


def smallest_gains(findings: Iterable[Finding]) -> dict[str, float]:
    """For each op, the gain in its output that would fail some workload, whichever rank had it."""
    by_rank: dict[tuple[object, ...], tuple[str, float]] = {}
    for each in findings:
        if (gain := each.smallest_gain) is not None and not each.unrecorded:
            key = each.place, each.stage, each.ranks
            by_rank[key] = each.place, min(gain, by_rank.get(key, ("", math.inf))[1])
    gains: dict[str, float] = {}
    for place, gain in by_rank.values():
        gains[place] = max(gain, gains.get(place, 0.0))
    return gains


@dataclass(frozen=True)
class Sensitivity:
    weakest: str
    gain: float  # at that op
    typical: float

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "Sensitivity | None":
        if not (gains := smallest_gains(findings)):
            return None
        weakest = max(gains, key=gains.__getitem__)
        return cls(weakest, gains[weakest], median(gains.values()))

    def __str__(self) -> str:
        return (
            f"a gain of {100 * self.gain:.2g}% would have failed at any op, and one of "
            f"{100 * self.typical:.2g}% at half of them. The weakest is {self.weakest}"
        )
