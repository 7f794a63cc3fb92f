"""The outcome of each comparison."""

from dataclasses import dataclass
from typing import Literal

from ..numerics.bounds import Distance

LOGITS = "logits"
Stage = Literal["call", "input", "codes", "output"]
STAGES: tuple[Stage, ...] = ("call", "input", "codes", "output")


@dataclass(frozen=True)
class Finding:
    """One comparison. `ranks` has several entries where their partial sums were added up."""

    layer: str
    stage: Stage
    measure: str
    step: int
    ranks: tuple[int, ...]
    distance: Distance

    @property
    def ok(self) -> bool:
        return self.distance.ok

    def __str__(self) -> str:
        return (
            f"{self.layer}, rank {'+'.join(map(str, self.ranks))}, step {self.step}: {self.stage}, "
            f"{self.measure}: error {self.distance.error:.3g}, bound {self.distance.bound:.3g}"
        )
