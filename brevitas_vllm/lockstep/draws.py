"""Whether a drawn token fits its distribution. `scores` are the logits over the temperature.

vLLM applies the bias and all bans, then the penalties, the temperature, min-p, top-k and top-p.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..numerics.bounds import Distance, compare_likelihoods
from .recordings.requests import BAN, Sampling

# The draws are tested against the distributions whose logits are scaled by each of these.
_OTHER_SCALES = torch.tensor([-4, -2, -1, 1, 2, 4], dtype=torch.float64).div(4).exp2()


def _banned(sampling: Sampling, answer: Sequence[int]) -> list[int]:
    """A bad word's last token is banned once the answer ends in its others."""
    words = (
        w for w in sampling.bad_words or () if list(answer[len(answer) + 1 - len(w) :]) == w[:-1]
    )
    is_early = len(answer) < sampling.min_tokens
    return [*(word[-1] for word in words), *(sampling.stop_token_ids or ()) * is_early]


def scores_of(
    logits: Tensor, ids: Tensor, sampling: Sampling, prompt: Sequence[int], answer: Sequence[int]
) -> Tensor:
    """For the tokens `ids`, which have these logits after the prompt and the answer so far."""

    def among(tokens: Sequence[int]) -> Tensor:
        return torch.isin(ids, ids.new_tensor(tokens))

    scores = logits.to(torch.float64, copy=True)
    for token, bias in (sampling.logit_bias or {}).items():
        scores[ids == token] += bias
    if allowed := sampling.allowed_token_ids:
        scores[~among(allowed)] = -torch.inf
    if banned := _banned(sampling, answer):
        scores[among(banned)] = -torch.inf
    if (factor := sampling.repetition_penalty) != 1:
        lowered = torch.where(scores > 0, scores / factor, scores * factor)
        scores = lowered.where(among([*prompt, *answer]), scores)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in Counter(answer).items():
            scores[ids == token] -= sampling.frequency_penalty * count + sampling.presence_penalty
    return scores / (sampling.temperature or 1.0)


def _processors(sampling: Sampling) -> list[str]:
    """Those that the workload chose. In a model with images, every request bans their tokens."""
    only_bans = set((sampling.logit_bias or {}).values()) <= {BAN}
    return [name for name in sampling.processors if not (name == "logit_bias" and only_bans)]


def check_end(sampling: Sampling, answer: Sequence[int], most: int) -> tuple[str, float, float]:
    """An answer goes on until its first stop token, or until it has the `most` tokens."""
    stops = (at + 1 for at, token in enumerate(answer) if token in (sampling.stop_token_ids or ()))
    return "answers that end at the wrong token", float(len(answer) != next(stops, most)), 0


def check_token(
    sampling: Sampling, scores: Tensor, score: Tensor, bound: float
) -> Iterator[tuple[str, float, float]]:
    """Tokens that tie are all allowed, since a sampler may keep any of them."""
    under = f", under {' and '.join(used)}" if (used := _processors(sampling)) else ""
    yield f"tokens that are not allowed{under}", float(score == -torch.inf), 0
    if not sampling.temperature:
        # A processor computes in float32, so it can round two scores to a tie.
        is_lower = score < scores.max() - bound * bool(used)
        yield f"greedy tokens that are not the likeliest{under}", float(is_lower), 0
        return
    if sampling.min_p:
        lowest = scores.max() + math.log(sampling.min_p)
        yield "below min-p", max(0.0, float(lowest - score)), bound
        scores = scores[scores >= lowest - bound]
    if 0 < sampling.top_k < len(scores):
        above = scores > score + bound * bool(used)
        yield f"tokens outside top-k{under}", float(above.sum() >= sampling.top_k), 0
        scores = scores[scores >= scores.topk(sampling.top_k).values[-1]]
    if sampling.top_p < 1:
        likelier = float(scores.softmax(0)[scores > score].sum())
        yield "beyond top-p", max(0.0, likelier - sampling.top_p), bound


def surely_kept(scores: Tensor, sampling: Sampling, bound: float) -> Tensor:
    """The scores of the tokens that any sound sampler keeps, however it rounds or breaks ties."""
    if sampling.min_p:
        scores = scores[scores >= scores.max() + math.log(sampling.min_p) + bound]
    if 0 < sampling.top_k < len(scores):
        scores = scores[scores > scores.topk(sampling.top_k + 1).values[-1]]
    if sampling.top_p < 1:
        scores = scores.sort(descending=True).values
        shares = scores.softmax(0)
        doubtful = scores[shares.cumsum(0) - shares >= sampling.top_p - bound]
        scores = scores[scores > doubtful[0]] if len(doubtful) else scores
    return scores[scores > -torch.inf]


def log_ratios(kept: Tensor, score: Tensor) -> Tensor:
    """How much likelier a draw is under each of the other distributions, as a logarithm.

    Given that it is among the tokens that are surely `kept`, its distribution is known exactly.
    """
    own = score - kept.logsumexp(0)
    scaled = score * _OTHER_SCALES - (kept * _OTHER_SCALES[:, None]).logsumexp(1)
    # A sampler that truncates too much keeps only the likeliest tokens. It may do so for only some
    # requests, so each of these distributions is mixed half and half with the right one.
    counts = [max(1, len(kept) // part) for part in (2, 4, 16, len(kept))]
    ranks = [len(kept) - count for count in counts]
    lowest = torch.from_numpy(np.partition(kept.numpy(), ranks)[ranks])
    narrowed = score - kept.where(kept >= lowest[:, None], -torch.inf).logsumexp(1)
    mixed = narrowed.where(score >= lowest, -torch.inf).logaddexp(own) - math.log(2)
    return torch.cat([scaled, mixed]) - own


class SeveralSamples:
    """The `n` samples of a prompt are drawn apart, so they are equal only as often as by chance."""

    MEASURE = "unlikeliness of equal samples of one prompt"

    def __init__(self) -> None:
        # By prompt and answer, the log-probability of drawing each sample that has that answer.
        self._samples: dict[tuple[tuple[int, ...], ...], list[float]] = defaultdict(list)

    def add(self, prompt: Sequence[int], answer: Sequence[int], index: int, logprob: float) -> None:
        """For each token of each sample in turn. `logprob` is that of drawing it."""
        own = self._samples[tuple(prompt), tuple(answer)]
        own.append(logprob + (own.pop() if index else 0.0))

    def compare(self) -> Distance | None:
        """Against a sampler that repeats one sample, which gives a repeated answer for certain."""
        if not (count := sum(map(len, self._samples.values()))):
            return None
        log_ratio = max(-sum(own[1:2]) for own in self._samples.values())
        # Any two of the samples could have been the equal ones.
        return compare_likelihoods(torch.full([count**2], float(log_ratio)))
