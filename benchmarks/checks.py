"""Nothing is timed before its result has been held to the project's bounds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from brevitas_vllm.numerics.bounds import Distance

# JSON has no infinity, which is the share of a NaN.
_LARGEST_SHARE = 1e6


class WrongError(AssertionError):
    def __init__(self, what: str, distance: Distance) -> None:
        super().__init__(f"its {what} error is {distance}")
        self.share = share_of(distance)


@dataclass(frozen=True)
class Checked:
    """A call whose result was right."""

    call: Callable[[], object]
    error_share: float
    size: int = 0  # the bytes of weights that it reads
    departure: str | None = None


def share_of(distance: Distance) -> float:
    return float(f"{min(distance.share, _LARGEST_SHARE):.3g}")


def error_share(distances: Iterable[tuple[str, Distance]]) -> float:
    """The largest share of its bound that any of these errors uses. Raises if one exceeds it."""
    what, distance = max(distances, key=lambda pair: pair[1].share)
    if not distance.ok:
        raise WrongError(what, distance)
    return share_of(distance)
