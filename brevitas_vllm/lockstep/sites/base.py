"""What every kind of site does."""

import random
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...numerics.bounds import Distance, attention_bound, closest, relative_error, segment_bound
from ..engine_run import ROWS_PER_STEP, EngineRun
from ..failure_file import FailedOp
from ..findings import POSITION_RANGES, WRONG, Finding, Stage, WorstToken
from ..reference import Reference
from ..reference_pass import ReferencePass
from ..rows import take_rows
from ..segment_model import SegmentModel

# The ranks, their values at the end of a segment, and which of the reference's columns those are.
SegmentEnd = tuple[tuple[int, ...], Tensor, slice]


class Site(ABC):
    """`lockstep` calls `find`, `check_calls`, `attach`, `measure_segment` and `compare` in turn.

    A call is what the recorder stores for one rank in one step. Its `output` has a row for each
    token.
    """

    kind: ClassVar[str]
    # Whether the reference's own layer gives way to a placeholder, which `attach` then serves.
    replaces_layer = False
    # Whether the reference attended on its way here from the last site. `lockstep` sets this.
    segment_has_attention = False
    # Brevitas quantizes the values after the softmax, but their segment does not depend on it.
    feeds_attention = False

    def __init__(self, name: str, run: EngineRun, *, required: bool) -> None:
        """A required site fails if the engine did not record it. Any other is just left out."""
        self.name, self.run, self.required = name, run, required
        self._segment_bound = 0.0
        self._segment_errors: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)

    @classmethod
    @abstractmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator["Site"]:
        """All sites of this kind in the model."""

    def rows(self, step: int) -> Tensor:
        """The rows that this site must compute in a step, in ascending order."""
        return self.run.rows[step]

    @cached_property
    def calls(self) -> dict[int, dict[int, Any]]:
        """By step and rank. An engine may pad a batch at its end, and those rows are left out."""
        return {
            step: {
                rank: take_rows(call, slice(needed)) if len(call.output) > needed else call
                for rank, call in by_rank.items()
            }
            for step, by_rank in self.run.calls(self.name).items()
            if (needed := len(self.rows(step)))
        }

    @property
    def first_calls(self) -> dict[int, Any]:
        """By rank. These tell what is the same in every step."""
        return next(iter(self.calls.values()))

    def check_calls(self) -> Iterator[Finding]:
        """A failure for each step in which the site did not run on its tokens."""
        for step in self.run.steps:
            needed, by_rank = len(self.rows(step)), self.calls.get(step, {})
            if needed and (not by_rank or by_rank.keys() != self.first_calls.keys()):
                yield self.wrong_call("calls missing", step)
            elif any(len(call.output) != needed for call in by_rank.values()):
                yield self.wrong_call("calls on other tokens than were routed to it", step)

    def gather(self, rows: Tensor, rank: int, tensor_of: Callable[[Any], Tensor]) -> Tensor:
        """One of a rank's recorded tensors, for rows from any steps."""
        rows, order = rows.sort()
        steps, counts = self.run.step_of[rows].unique_consecutive(return_counts=True)
        pieces = [
            tensor_of(self.calls[step][rank]).index_select(
                0, torch.searchsorted(self.rows(step), own)
            )
            for step, own in zip(steps.tolist(), rows.split(counts.tolist()), strict=True)
        ]
        return torch.cat(pieces).index_select(0, order.argsort())

    def keys_of(self, rows: Tensor) -> Tensor:
        """The most keys that each of these rows can attend to."""
        return self.run.position_of[rows] + 1

    def sample(self, step: int) -> Tensor:
        """The indices of the rows of a step's calls that a costly comparison checks."""
        count = len(self.rows(step))
        if self.run.sample_seed is None or count <= ROWS_PER_STEP:
            return torch.arange(count)
        # Kernels go wrong most often at the ends of a batch. Each site draws other rows.
        generator = random.Random(f"{self.run.sample_seed} {self.name} {step}")
        inner = generator.sample(range(1, count - 1), ROWS_PER_STEP - 2)
        return torch.tensor([0, *sorted(inner), count - 1])

    def attach(self, reference: ReferencePass) -> None:  # noqa: B027
        """Offer what the reference computes here, and make it go on from the engine's output."""

    def segment_ends(self, rows: Tensor) -> Iterator[SegmentEnd]:
        """The engine's counterpart of what `attach` offers."""
        return iter(())

    def measure_segment(
        self, rows: Tensor, rounded: Tensor, precise: Tensor, dtype: torch.dtype
    ) -> None:
        """Only an error for each row is kept, since the bound is known after the last batch."""
        self._segment_bound = max(self._segment_bound, segment_bound(rounded.to(dtype), precise))
        for ranks, actual, columns in self.segment_ends(rows):
            errors = relative_error(actual, precise, columns).nan_to_num(torch.inf, torch.inf)
            self._segment_errors[ranks].append((rows, errors))

    def compare_segment(self, stage: Stage) -> Iterator[Finding]:
        for ranks, pieces in self._segment_errors.items():
            rows, errors = map(torch.cat, zip(*pieces, strict=True))
            keys = self.keys_of(rows) * self.segment_has_attention
            distance = closest(errors, attention_bound(self._segment_bound, keys))
            yield self.finding(stage, "relative", rows, ranks, distance)

    @abstractmethod
    def compare(self, model: SegmentModel) -> Iterator[Finding]:
        """Compare each call with the reference. `model` is the one in float64."""

    def failed_op(self, finding: Finding) -> FailedOp | None:
        """What `brevitas-vllm replay` needs to run the op of a failed comparison again."""
        return None

    def finding(
        self, stage: Stage, measure: str, rows: Tensor, ranks: Iterable[int], distance: Distance
    ) -> Finding:
        """`rows` are those that `distance` was measured on."""
        shares = distance.by_row
        shares = torch.full([len(rows)], distance.share) if shares is None else shares.float()
        positions, row = self.run.position_of[rows], int(rows[shares.argmax()])
        step, failing = int(self.run.step_of[row]), positions[shares > 1].tolist()
        position, size = int(self.run.position_of[row]), self.run.step_sizes[step]
        ranges = torch.bucketize(positions, POSITION_RANGES, right=True) - 1
        return Finding(
            *(self.name, self.kind, stage, measure, step, tuple(ranks)),
            replace(distance, by_row=None),
            self.run.workload,
            WorstToken(row, position, size, len(failing), min(failing, default=0)),
            torch.full(POSITION_RANGES.shape, -1.0).scatter_reduce(0, ranges, shares, "amax"),
        )

    def wrong_call(self, problem: str, step: int = 0) -> Finding:
        run = self.run
        return Finding(self.name, self.kind, "call", problem, step, run.ranks, WRONG, run.workload)
