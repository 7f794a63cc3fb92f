"""The result of one comparison."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from ..departures import DEPARTURES
from ..numerics.bounds import Distance
from .failure_file import FailedOp

# What is compared at a site, in the order in which the engine computes it. An "output" is a float
# computation, which may round. A "result" must be exact: an output quantizer's, or an embedding's.
Stage = Literal["call", "input", "routing", "transform", "codes", "output", "result", "adapter"]
STAGES: tuple[Stage, ...] = get_args(Stage)

RELATIVE, GAIN, SCALE = "relative", "slope of a gain", "slope along the scale"
SUMS, IN_OTHER_BATCH = "sums of all rows", "change of a row in another batch"
# A gain moves the error of each of these measures by its own size.
_SHOW_A_GAIN = RELATIVE, "rms", GAIN

# For something that is simply wrong, such as a missing call, and has no size.
WRONG = Distance(1, 0)
# The first position of each range that the report plots. There are four for each doubling.
POSITION_RANGES = torch.logspace(0, 20, 81, base=2, dtype=torch.float64).round().long().unique() - 1


@dataclass(frozen=True)
class WorstToken:
    """The token of a comparison that used most of its bound."""

    row: int
    position: int
    step_size: int
    failing: int  # how many tokens of the comparison are out of bounds
    first_failing: int  # the smallest position among those

    def __str__(self) -> str:
        others = f"; {self.failing} tokens fail, from position {self.first_failing} on"
        return f"position {self.position}, in a step of {self.step_size}" + others * (
            self.failing > 1
        )


@dataclass(frozen=True)
class Finding:
    """One comparison of some tokens, whether it passed or failed."""

    site: str
    kind: str
    stage: Stage
    measure: str
    step: int  # that of the worst token, counted from the start of the workload
    ranks: tuple[int, ...]  # There are several where their partial sums were added up.
    distance: Distance
    workload: str = ""
    token: WorstToken | None = None
    # The largest share of the bound in each of `POSITION_RANGES`, or -1 where it has no token.
    by_position: Tensor | None = field(default=None, compare=False, repr=False)
    # At a site's input, the op that has computed it, and which of several inputs it is.
    op: str = ""
    part: str = ""
    unrecorded: bool = False  # whether the engine ran with only its logits recorded
    remarks: tuple[str, ...] = ()
    # The first failure of a workload has this, if its op can run without the model.
    failed_op: FailedOp | None = field(default=None, compare=False, repr=False)
    # For a layer of another method: how far the engine is from the reference without each of the
    # departures that it has made, and its rule for a dynamic scale.
    departures: Mapping[str, float] = field(default_factory=dict)
    rule: str = ""
    is_departure: bool = False  # whether it is the failure for one that was not accepted

    def as_departure(self, name: str, distance: Distance) -> "Finding":
        """The failure for a departure at this place, which the user has not accepted."""
        remarks = f"vLLM {DEPARTURES[name].what}", f"Pass --accept {name} to allow that"
        return replace(
            self,
            measure=f"the departure {name}",
            distance=distance,
            token=None,
            by_position=None,
            remarks=remarks,
            failed_op=None,
            departures={name: distance.error},
            is_departure=True,
        )

    @property
    def ok(self) -> bool:
        return self.distance.ok

    @property
    def place(self) -> str:
        """The op that was compared, in words."""
        site = f"the {self.part} of {self.site}" if self.part else self.site
        return f"the {self.op} before {site}" if self.op else site

    @property
    def smallest_gain(self) -> float | None:
        """With a gain this large in the recorded output, of either sign, this would have failed."""
        error, bound = self.distance.error, self.distance.bound
        is_known = self.ok and self.measure in _SHOW_A_GAIN and error < 1
        return (bound + error) / (1 - error) if is_known else None

    def __str__(self) -> str:
        workload = self.workload + ", unrecorded" * self.unrecorded
        where = ": ".join(str(part) for part in (workload, self.token) if part)
        line = (
            f"{self.place}, rank {'+'.join(map(str, self.ranks))}, step {self.step}: {self.stage}, "
            f"{self.measure}: error {self.distance}" + f" ({where})" * bool(workload)
        )
        return ". ".join([line, *self.remarks])
