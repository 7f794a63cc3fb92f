"""What every kind of site does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...numerics.bounds import Distance, closest, op_bound
from ...numerics.slopes import Slope
from ..failure_file import FailedOp
from ..findings import POSITION_RANGES, WRONG, Finding, Stage, WorstToken
from ..ops import WIRING, Actual, Expected, OpErrors
from ..recordings.engine_run import EngineRun
from ..recordings.rows import take_rows
from ..recordings.sampling import Sample
from ..reference_pass import ReferencePass
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .op_calls import op_before

# Runs the reference again, for the row of a finding at the end of an op.
ExpectedAt = Callable[[Finding], Expected]


class Site(ABC):
    """`lockstep` calls `find`, `check_calls`, `attach`, `measure` and `compare` in turn.

    A call is what the recorder stores for one rank in one step. Its `output` has a row for each
    token, or in a large model for each that was kept.
    """

    kind: ClassVar[str]
    # Whether the reference's own layer gives way to a placeholder, which `attach` then serves.
    replaces_layer = False
    has_token_rows = True  # whether each of its rows is one of the step's tokens
    depends_on_batch = False  # If so, a comparison needs all of a step's rows.

    def __init__(self, name: str, run: EngineRun, *, required: bool) -> None:
        """A required site fails if the engine did not record it. Any other is just left out."""
        self.name, self.run, self.required = name, run, required
        self._errors: dict[str, OpErrors] = {}

    @classmethod
    @abstractmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator["Site"]:
        """All sites of this kind in the model."""

    @property
    def runs_in_every_step(self) -> bool:
        """If so, a step in which the engine did not show it is worth a note."""
        return True

    def rows(self, step: int) -> Tensor:
        """The rows that this site must compute in a step, in ascending order."""
        return self.run.rows[step]

    @cached_property
    def samples(self) -> dict[int, dict[int, Sample]]:
        """By step and rank, for the calls of which only some rows were kept."""
        return self.run.samples(self.name)

    def recorded_rows(self, step: int) -> Tensor:
        """Those that the step's calls have."""
        sample = next(iter(self.samples.get(step, {}).values()), None)
        return self.rows(step)[sample.index] if sample else self.rows(step)

    def _indices(self, rows_of: Callable[[int], Tensor]) -> Tensor:
        """For each row of the run, its index among the rows of its step, or else -1."""
        found, rows = torch.full_like(self.run.step_of, -1), [*map(rows_of, self.calls)]
        if rows:
            found[torch.cat(rows)] = torch.cat([torch.arange(len(own)) for own in rows])
        return found

    @cached_property
    def _index_in_call(self) -> Tensor:
        return self._indices(self.recorded_rows)

    @cached_property
    def _index_in_step(self) -> Tensor:
        return self._indices(self.rows)

    @cached_property
    def is_recorded(self) -> Tensor:
        """For each row of the run."""
        return self._index_in_call >= 0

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
            counts = {rank: len(call.output) for rank, call in by_rank.items()}
            counts |= {rank: each.count for rank, each in self.samples.get(step, {}).items()}
            if needed and (not by_rank or by_rank.keys() != self.first_calls.keys()):
                yield self.wrong_call("calls missing", step)
            elif needed and any(count != needed for count in counts.values()):
                yield self.wrong_call("calls on other tokens than were routed to it", step)

    def _gather(self, rows: Tensor, tensors: Mapping[int, Tensor], index_of: Tensor) -> Tensor:
        """`tensors` are by step, and `index_of` says where in its step's tensor each row is."""
        distinct, order = rows.unique(return_inverse=True)
        steps, counts = self.run.step_of[distinct].unique_consecutive(return_counts=True)
        indices = zip(steps.tolist(), index_of[distinct].split(counts.tolist()), strict=True)
        pieces = [
            tensors[step] if len(own) == len(tensors[step]) else tensors[step].index_select(0, own)
            for step, own in indices
        ]
        joined = torch.cat([tensors[min(tensors)][:0], *pieces])
        return joined if torch.equal(distinct, rows) else joined.index_select(0, order)

    def gather(self, rows: Tensor, rank: int, tensor_of: Callable[[Any], Tensor]) -> Tensor:
        """One of a rank's recorded tensors, for rows from any steps. Any that it lacks are NaN."""
        tensors = {step: tensor_of(by_rank[rank]) for step, by_rank in self.calls.items()}
        known = self.is_recorded[rows]
        values = self._gather(rows[known], tensors, self._index_in_call)
        if known.all():
            return values
        whole = values.new_full((len(rows), *values.shape[1:]), torch.nan)
        return whole.index_copy_(0, known.nonzero()[:, 0], values)

    def checked(self, step: int) -> Tensor:
        """The indices of the rows of a step's calls that a costly comparison checks."""
        count, sampling = len(self.recorded_rows(step)), self.run.sampling
        is_whole = sampling and step not in self.samples and not self.depends_on_batch
        return sampling.rows(step, count) if sampling and is_whole else torch.arange(count)

    def attach(self, reference: ReferencePass) -> None:  # noqa: B027
        """Offer what the reference computes here, and make it go on from the engine's output."""

    def actual(self, rows: Tensor, part: str) -> Iterator[Actual]:
        """The engine's counterpart of what `attach` offers."""
        return iter(())

    def can_compare(self, rows: Tensor) -> Tensor:
        return self.is_recorded[rows]

    def measure(self, part: str, expected: Expected, rounded: Tensor) -> None:
        """`rounded` is what the reference offered in the engine's dtype."""
        errors = self._errors.setdefault(part, OpErrors(rounded.dtype))
        in_slope = torch.ones(len(rounded), dtype=torch.bool)
        if self.run.sampling:
            # The reference has NaN wherever it would have needed a row that was not kept. In a
            # kept row, NaN stands for a value that the engine lacks, and must fail.
            is_known = ~expected.values.sum(1).isnan() | self.in_slope(expected.rows)
            expected, rounded = expected.take(is_known), rounded[is_known]
            in_slope = self.in_slope(expected.rows)
        if len(rounded):
            errors.add(expected, rounded, self.actual(expected.rows, part), in_slope)

    def in_slope(self, rows: Tensor) -> Tensor:
        """In a large model, the kept rows are enough for a slope."""
        return self.run.is_kept[rows]

    def positions(self) -> Tensor:
        return self.run.position_of

    def compare_op(self, stage: Stage, part: str = "") -> Iterator[Finding]:
        """The op that ends here. At the stage `output` that is the site itself."""
        if (errors := self._errors.get(part)) is None:
            if self.required:
                yield self.wrong_call("calls too many, since the reference never calls it")
            return
        op = errors.op.name if stage == "input" else ""
        for measure, rows, ranks, distance in errors.compare(self.positions()):
            yield replace(self.finding(stage, measure, rows, ranks, distance), op=op, part=part)

    def by_row(self, rank: int, field: str) -> tuple[Tensor, Tensor] | None:
        """The rows for which the samples have a number under this name, and those numbers."""
        found = {step: getattr(by_rank[rank], field) for step, by_rank in self.samples.items()}
        if not (known := {step: each for step, each in found.items() if each is not None}):
            return None
        return torch.cat([*map(self.rows, known)]), torch.cat([*known.values()])

    def compare_wiring(self, dtype: torch.dtype) -> Iterator[Finding]:
        """In a large model, for the rows that were not kept."""
        # An image or an adapter can rightly add to some rows, and to none that was kept.
        if any(each.image or each.adapter for each in self.run.requests.values()):
            return
        for rank in self.first_calls:
            if found := self.by_row(rank, "miswiring"):
                distance = closest(found[1], op_bound(WIRING.roundings or 0, dtype, 0))
                yield self.finding("input", "wiring of all rows", found[0], [rank], distance)

    @abstractmethod
    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        """Compare each call with the reference. `model` is the one in the wide dtype."""

    def failed_op(
        self, finding: Finding, reference: Reference, expected_at: ExpectedAt
    ) -> FailedOp | None:
        """What `brevitas-vllm replay` needs to run the op of a failed comparison alone."""
        if not (finding.op and finding.token):
            return None
        ends = self.actual(torch.tensor([finding.token.row]), finding.part)
        values, columns = next(end[1:] for end in ends if end[0] == finding.ranks)
        expected = expected_at(finding).values[:, columns]
        return op_before(self.run, reference, finding, values, expected)

    def finding(
        self, stage: Stage, measure: str, rows: Tensor, ranks: Iterable[int], distance: Distance
    ) -> Finding:
        """`rows` are those that `distance` was measured on."""
        shares = distance.by_row
        shares = torch.full([len(rows)], distance.share) if shares is None else shares.float()
        positions, row = self.run.position_of[rows], int(rows[shares.argmax()])
        step, failing = int(self.run.step_of[row]), positions[shares > 1].tolist()
        position, size = int(self.run.position_of[row]), self.run.step_sizes[step]
        token = WorstToken(row, position, size, len(failing), min(failing, default=0))
        ranges = torch.bucketize(positions, POSITION_RANGES, right=True) - 1
        profile = torch.full(POSITION_RANGES.shape, -1.0).scatter_reduce(0, ranges, shares, "amax")
        # A slope is one number for all rows, and a single row's may pass its bound by chance.
        is_slope = isinstance(distance, Slope)
        return Finding(
            *(self.name, self.kind, stage, measure, step, tuple(ranks)),
            replace(distance, by_row=None),
            self.run.workload,
            None if is_slope and distance.ok else token,
            None if is_slope else profile,
        )

    def finding_of_no_token(
        self, stage: Stage, measure: str, step: int, ranks: Iterable[int], distance: Distance
    ) -> Finding:
        where, distance = (step, tuple(ranks)), replace(distance, by_row=None)
        return Finding(self.name, self.kind, stage, measure, *where, distance, self.run.workload)

    def wrong_call(self, problem: str, step: int = 0) -> Finding:
        return self.finding_of_no_token("call", problem, step, self.run.ranks, WRONG)
