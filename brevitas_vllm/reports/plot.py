"""Lays out a plot of errors as shares of their bounds, for the report to draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 900, 210, 70, 12, 182
_FEWEST_DECADES = 2


@dataclass(frozen=True)
class Plot:
    dots: list[tuple[float, float]]
    ticks: list[tuple[float, str]]
    bound: float


def plot(shares: Sequence[float]) -> Plot:
    """Places the shares on a logarithmic axis.

    A point without error lies at the bottom. One that should be exact but is not lies at the top.
    """
    decades = [math.log10(share) for share in shares if 0 < share < math.inf]
    low = math.floor(min([-_FEWEST_DECADES, *decades])) - 1
    high = math.ceil(max([0, *decades])) + 1

    def height(decade: float) -> float:
        return round(BOTTOM - (min(decade, high) - low) / (high - low) * (BOTTOM - TOP), 1)

    pitch = (WIDTH - LEFT) / max(len(shares), 1)
    dots = [
        (round(LEFT + (at + 0.5) * pitch, 1), height(math.log10(share) if share else low))
        for at, share in enumerate(shares)
    ]
    step = math.ceil((high - low) / 8)
    inner = [d for d in range(low + step, high - step + 1) if d % step == 0]
    ticks = [(height(decade), f"{10.0**decade:g}") for decade in inner]
    return Plot(dots, [(height(low), "0"), *ticks, (height(high), "not exact")], height(0))
