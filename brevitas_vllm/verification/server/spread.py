"""Holds a server's log-probabilities to the reference's own spread under rounding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...lockstep.workloads.server import Answer
from ...numerics.bounds import Distance
from .scoring import Scorer

NOISY_RUNS = 3
# A near tie that the server has flipped may not flip in those runs, but it does in this many.
MOST_NOISY_RUNS = 16
# The noise is about as large as a sound engine's rounding. The errors of two sound attention
# routines have been seen to differ by a factor of about 3, and this leaves room above that.
SPREAD_FACTOR = 4.0
# The positions of one request err together, so the median of a few says little.
_POSITIONS_FOR_A_MEDIAN = 100


@dataclass(frozen=True)
class LogprobFinding:
    workload: str
    measure: str
    distance: Distance
    where: str

    @property
    def is_median(self) -> bool:
        return self.measure.endswith("median")

    def __str__(self) -> str:
        return f"{self.workload}, {self.measure}: error {self.distance} ({self.where})"


class Spread:
    """What the reference gives for one workload's answers, and how far noise moves that."""

    def __init__(self, workload: str, answers: Sequence[Answer], scorer: Scorer) -> None:
        self.workload, self.answers = workload, answers
        self._expected = scorer.scores(answers)
        runs = (scorer.scores(answers, noise=seed) for seed in range(NOISY_RUNS))
        self._spread = torch.stack([self._errors(scores) for scores in runs])
        self._places = [(each, at) for each in answers for at in each.positions.tolist()]
        decoded = torch.tensor([at >= each.prompt_length for each, at in self._places])
        self._phases = {"teacher-forced": ~decoded, "decoded": decoded}

    @property
    def is_finite(self) -> bool:
        return bool(self._spread.isfinite().all())

    def _errors(self, scores: Tensor) -> Tensor:
        """For each position, the largest difference of a log-probability."""
        return (scores - self._expected).abs().nan_to_num(torch.inf, torch.inf).amax(1)

    def _place(self, row: int, beyond: Tensor) -> str:
        answer, position = self._places[row]
        place = f"position {position} of a request whose prompt has {answer.prompt_length} tokens"
        if not beyond.any():
            return place
        first = min(self._places[at][1] for at in beyond.nonzero().flatten().tolist())
        return f"{place}; {int(beyond.sum()):,} positions fail, from position {first} on"

    def look_for_rare_flips(self, scores: Tensor, scorer: Scorer) -> None:
        """Adds noisy runs while only maxima fail, as they would if a rare flip were the cause."""
        while len(self._spread) < MOST_NOISY_RUNS:
            failures = [finding for finding in self.compare(scores) if not finding.distance.ok]
            if not failures or any(finding.is_median for finding in failures):
                return
            errors = self._errors(scorer.scores(self.answers, noise=len(self._spread)))
            self._spread = torch.cat([self._spread, errors[None]])

    def compare(self, scores: Tensor) -> Iterator[LogprobFinding]:
        """The median shows a small fault everywhere, and the maximum a large one anywhere."""
        errors, bound = self._errors(scores), SPREAD_FACTOR * float(self._spread.max())
        for phase, rows in self._phases.items():
            if (count := int(rows.sum())) >= _POSITIONS_FOR_A_MEDIAN:
                typical = SPREAD_FACTOR * float(self._spread[:, rows].median())
                distance = Distance(float(errors[rows].median()), typical)
                where = f"{count:,} positions"
                yield LogprobFinding(self.workload, f"{phase} median", distance, where)
            if count:
                worst = int(errors.where(rows, -1).argmax())
                distance = Distance(float(errors[worst]), bound)
                where = self._place(worst, rows & (errors > bound))
                yield LogprobFinding(self.workload, f"{phase} maximum", distance, where)
