"""What every kind of site does."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...numerics.bounds import Distance
from ..engine_run import EngineRun
from ..findings import WRONG, Finding, Stage
from ..reference import Reference
from ..replay import Expected, Replay


class Site(ABC):
    """`lockstep` calls `find`, `check_calls`, `attach` and `compare`, in that order."""

    kind: ClassVar[str]
    # What the recorder stores for one rank in one step. Its `output` has a row for each token.
    call_type: ClassVar[type]
    # Whether the reference's own layer gives way to a placeholder, which `attach` then serves.
    replaces_layer = False

    def __init__(self, name: str, run: EngineRun, *, required: bool) -> None:
        """A required site fails if the engine did not record it. Any other is just left out."""
        self.name, self.run, self.required = name, run, required
        self.calls: dict[int, dict[int, Any]] = run.calls(name)

    @classmethod
    @abstractmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator["Site"]:
        """All sites of this kind in the model."""

    def token_indices(self, step: int) -> Tensor:
        """The tokens that this site must compute in a step, in the order of its rows."""
        return self.run.token_indices(step)

    def check_calls(self) -> Iterator[Finding]:
        """A failure for each step in which the site did not run on exactly its tokens."""
        for step in self.run.steps:
            needed = len(self.token_indices(step))
            row_counts = [len(call.output) for call in self.calls.get(step, {}).values()]
            if needed and not row_counts:
                yield self.wrong_call("calls missing", step)
            elif any(count != needed for count in row_counts):
                yield self.wrong_call("calls on other tokens than were routed to it", step)

    def attach(self, replay: Replay) -> None:  # noqa: B027
        """Keep what the reference computes here, and make it go on from the engine's output."""

    @abstractmethod
    def compare(self, expected: Expected) -> Iterator[Finding]:
        """Compare each call with the reference."""

    def each_call(self) -> Iterator[tuple[int, int, Any]]:
        """The step, the rank and the call."""
        for step, by_rank in self.calls.items():
            yield from ((step, rank, call) for rank, call in by_rank.items())

    def finding(
        self, stage: Stage, measure: str, step: int, ranks: Iterable[int], distance: Distance
    ) -> Finding:
        return Finding(self.name, self.kind, stage, measure, step, tuple(ranks), distance)

    def wrong_call(self, problem: str, step: int = 0) -> Finding:
        return self.finding("call", problem, step, self.run.ranks, WRONG)
