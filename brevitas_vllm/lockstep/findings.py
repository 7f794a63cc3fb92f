"""The outcome of each comparison."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..numerics.bounds import Distance

LOGITS = "logits"
# In the order in which they happen.
Stage = Literal["call", "input", "routing", "transform", "codes", "output", "result"]
STAGES: tuple[Stage, ...] = get_args(Stage)


def router_of(block: int) -> str:
    return f"the router of block {block}"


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
            f"{self.measure}: error {self.distance}"
        )
