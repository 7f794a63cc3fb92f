"""Whether a drawn token fits its distribution. `scores` are the logits over the temperature.

vLLM applies the bias and the allowed tokens, then the temperature, min-p, top-k and top-p.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .recordings.requests import Sampling

# The draws are tested against the distributions whose logits are scaled by each of these.
_OTHER_SCALES = torch.tensor([-4, -2, -1, 1, 2, 4], dtype=torch.float64).div(4).exp2()


def check_token(
    sampling: Sampling, scores: Tensor, score: Tensor, bound: float
) -> Iterator[tuple[str, float, float]]:
    """Tokens that tie are all allowed, since a sampler may keep any of them."""
    yield "tokens that are not allowed", float(score == -torch.inf), 0
    if not sampling.temperature:
        yield "greedy tokens that are not the likeliest", float(score < scores.max()), 0
        return
    if sampling.min_p:
        lowest = scores.max() + math.log(sampling.min_p)
        yield "below min-p", max(0.0, float(lowest - score)), bound
        scores = scores[scores >= lowest - bound]
    if 0 < sampling.top_k < len(scores):
        yield "tokens outside top-k", float((scores > score).sum() >= sampling.top_k), 0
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
