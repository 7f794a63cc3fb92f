"""Holds a server's sampled tokens to the log-probabilities that it gives beside them.

Every request that draws has a top-k below the number of those, so its whole distribution is known.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...lockstep.draws import (
    SeveralSamples,
    check_end,
    check_token,
    log_ratios,
    scores_of,
    surely_kept,
)
from ...lockstep.workloads.invariant import ALONE
from ...lockstep.workloads.lifecycle import CERTAIN
from ...lockstep.workloads.server import Answer
from ...numerics.bounds import Distance, closest, compare_likelihoods
from .spread import LogprobFinding

# float32 rounds logits of any usual size by far less than this.
_ROUNDING = 1e-3


def _scores(answer: Answer) -> Iterator[tuple[Tensor, Tensor]]:
    """For each decoded token, the scores of the likeliest tokens and its own."""
    prompt, decoded = answer.tokens[: answer.prompt_length], answer.tokens[answer.prompt_length :]
    for at, (ids, row) in enumerate(
        zip(*(x[-len(decoded) :] for x in (answer.ids, answer.logprobs)), strict=True)
    ):
        scores = scores_of(row, ids, answer.sampling, prompt, decoded[:at])
        yield scores[1:], scores[0]


def _known_draws(answer: Answer) -> Iterator[tuple[Tensor, Tensor]]:
    """Those for which the likeliest tokens hold all that top-k may keep."""
    sampling = answer.sampling
    banned = torch.tensor(list(sampling.logit_bias or ()), dtype=torch.long)
    for ids, (scores, score) in zip(answer.ids, _scores(answer), strict=True):
        scores = scores[~torch.isin(ids[1:], banned)]
        if len(scores) > sampling.top_k and scores[sampling.top_k - 1] > scores[-1]:
            yield scores, score


def _check_greedy(answer: Answer) -> Iterator[tuple[str, float, float]]:
    """No token that the server names may beat the chosen one, and nor may one with a large bias."""
    sampling, decoded = answer.sampling, answer.tokens[answer.prompt_length :]
    for scores, score in _scores(answer):
        yield from check_token(sampling, torch.cat([scores, score[None]]), score, _ROUNDING)
    bias = {token: x for token, x in (sampling.logit_bias or {}).items() if x >= CERTAIN / 2}
    ids = torch.tensor(list(bias), dtype=torch.long)
    for at, token in enumerate(decoded if bias else ()):
        best = ids[scores_of(torch.zeros(len(ids)), ids, sampling, (), decoded[:at]).argmax()]
        yield "tokens other than the one that the bias makes certain", float(token != best), 0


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
    samples = SeveralSamples()
    for answer in answers:
        sampling, decoded = answer.sampling, answer.tokens[answer.prompt_length :]
        checks = [] if sampling.temperature else list(_check_greedy(answer))
        # A server adds its own stop tokens, so only an answer that has one of ours must end there.
        if set(sampling.stop_token_ids or ()) & set(decoded):
            checks.append(check_end(sampling, decoded, answer.request.max_tokens))
        for measure, error, bound in checks:
            results[measure].append((error, bound))
        if not sampling.temperature:
            continue
        if sampling.n > 1:
            for at, (scores, score) in enumerate(_scores(answer)):
                # Leaving out some of the tokens that top-k keeps can only make this likelier.
                kept = torch.cat([scores[: sampling.top_k - 1], score[None]]).unique()
                samples.add(answer.request.tokens, decoded, at, float(score - kept.logsumexp(0)))
        elif sampling.seed is not None:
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
    if distance := samples.compare():
        yield finding(
            samples.MEASURE, distance, sum(len(x.ids) for x in answers if x.sampling.n > 1)
        )
    for measure, own in ratios.items():
        yield finding(measure, compare_likelihoods(torch.stack(own).sum(0)), len(own))


def check_variants(workload: str, answers: Sequence[Answer]) -> Iterator[LogprobFinding]:
    """The variants of one request must have the same tokens and log-probabilities, bit for bit."""
    variants = {each.request.variant: each for each in answers if each.request.variant}
    for variant, answer in variants.items():
        if variant != ALONE:
            alone = variants[ALONE]
            is_same = torch.equal(answer.ids[:, 0], alone.ids[:, 0]) and torch.equal(
                answer.logprobs, alone.logprobs
            )
            distance, where = Distance(not is_same, 0), f"{len(alone.ids)} decoded tokens"
            yield LogprobFinding(workload, f"other bits {variant}", distance, where)
