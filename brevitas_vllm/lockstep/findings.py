"""The result of one comparison."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..numerics.bounds import Distance

# What is compared at a site, in the order in which the engine computes it. An "output" is a float
# computation, which may round. A "result" must be exact: an output quantizer's, or an embedding's.
Stage = Literal["call", "input", "routing", "transform", "codes", "output", "result"]
STAGES: tuple[Stage, ...] = get_args(Stage)
# For something that is simply wrong, such as a missing call, and has no size.
WRONG = Distance(1, 0)


@dataclass(frozen=True)
class Finding:
    """One comparison, whether it passed or failed."""

    site: str
    kind: str
    stage: Stage
    measure: str
    step: int
    ranks: tuple[int, ...]  # There are several where their partial sums were added up.
    distance: Distance

    @property
    def ok(self) -> bool:
        return self.distance.ok

    def __str__(self) -> str:
        return (
            f"{self.site}, rank {'+'.join(map(str, self.ranks))}, step {self.step}: {self.stage}, "
            f"{self.measure}: error {self.distance}"
        )
