"""Holds a server's sampled tokens to the log-probabilities that it gives beside them.

Every request has a top-k below the number of those, so its whole distribution is known.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...lockstep.draws import check_token, log_ratios, surely_kept
from ...lockstep.workloads.server import Answer
from ...numerics.bounds import Distance, closest, compare_likelihoods
from .spread import LogprobFinding

# float32 rounds logits of any usual size by far less than this.
_ROUNDING = 1e-3


def _known_draws(answer: Answer) -> Iterator[tuple[Tensor, Tensor]]:
    """The likeliest scores and the drawn token's, where those hold all that top-k may keep."""
    sampling = answer.sampling
    banned = torch.tensor(list(sampling.logit_bias or ()), dtype=torch.long)
    for ids, row in zip(answer.ids, answer.logprobs.double() / sampling.temperature, strict=True):
        scores = row[1:][~torch.isin(ids[1:], banned)]
        if len(scores) > sampling.top_k and scores[sampling.top_k - 1] > scores[-1]:
            yield scores, row[0]


def _same_tokens(first: Answer, second: Answer) -> Iterator[bool]:
    """One seed must give one token for as long as the two distributions are the same."""
    for at in range(len(first.ids)):
        if not torch.equal(first.logprobs[at, 1:], second.logprobs[at, 1:]):
            return
        yield bool(first.ids[at, 0] == second.ids[at, 0])


def check_draws(workload: str, answers: Sequence[Answer]) -> Iterator[LogprobFinding]:
    results: dict[str, list[tuple[float, float]]] = defaultdict(list)
    ratios: dict[str, list[Tensor]] = defaultdict(list)
    seeded: list[Answer] = []
    for answer in (each for each in answers if each.sampling.temperature):
        sampling = answer.sampling
        if sampling.seed is not None:
            # The seeded requests all have one prompt and seed, so they are no independent draws.
            for twin in seeded:
                for same in _same_tokens(twin, answer):
                    results["other tokens from one seed"].append((not same, 0))
            seeded.append(answer)
            continue
        for scores, score in _known_draws(answer):
            for measure, error, bound in check_token(sampling, scores, score, _ROUNDING):
                results[measure].append((error, bound))
            if len(kept := surely_kept(scores, sampling, _ROUNDING)) and score >= kept.min():
                measure = f"misfit at temperature {sampling.temperature:g}"
                ratios[measure].append(log_ratios(kept, score))

    def finding(measure: str, distance: Distance, count: int) -> LogprobFinding:
        return LogprobFinding(workload, measure, distance, f"{count:,} draws")

    for measure, pairs in results.items():
        errors, bounds = torch.tensor(pairs, dtype=torch.float64).T
        yield finding(measure, closest(errors, bounds), len(pairs))
    for measure, own in ratios.items():
        yield finding(measure, compare_likelihoods(torch.stack(own).sum(0)), len(own))
