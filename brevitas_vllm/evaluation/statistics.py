"""The measures of quality, token by token, and their confidence intervals.

Neighbouring tokens are not independent, so a standard error comes from the means of long batches.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev

import torch
from torch import Tensor

from ..checkpoint.provenance import BATCHES, Losses
from ..quantization.windows import batch_means
from .schema import Agreement, Interval
from .scoring import SAMPLED, Scores

# Student's t for 95%, with 31 degrees of freedom.
_T = 2.04
# Two perplexities agree within this many standard errors of their difference, and 0.1% more.
_ERRORS, _SLACK = 5, 1e-3
# The standard deviation of a normal distribution, in units of its median absolute deviation.
_SIGMA_PER_MAD = 1.4826


def _standard_error(batches: Sequence[float]) -> float:
    return stdev(batches) / math.sqrt(BATCHES) if all(map(math.isfinite, batches)) else math.nan


def mean_of(by_token: Tensor, most: float = math.inf) -> Interval:
    """For a measure that cannot be negative."""
    mean, reach = float(by_token.double().mean()), _T * _standard_error(batch_means(by_token))
    return Interval(value=mean, low=max(mean - reach, 0), high=min(mean + reach, most))


def exp_of_mean(by_token: Tensor) -> Interval:
    mean, reach = by_token.double().mean(), _T * _standard_error(batch_means(by_token))
    value, low, high = (float((mean + step).exp()) for step in (0, -reach, reach))
    return Interval(value=value, low=low, high=high)


def kl_divergence(original: Scores, other: Scores) -> Tensor:
    """An unbiased estimate of KL(original || other) over the whole vocabulary, in nats.

    Each token adds p log(p / q) - p + q. The last two cancel over the vocabulary, but they make
    every term small and positive, which keeps the variance of the sample low.
    """
    log_p, log_q = (torch.from_numpy(each.logprobs).double() for each in (original, other))
    p, q = log_p.exp(), log_q.exp()
    terms = torch.where(p > 0, p * (log_p - log_q), 0) - p + q
    ids = torch.from_numpy(original.candidates)
    is_counted = (ids[:, -SAMPLED:, None] == ids[:, None, :-SAMPLED]).any(2)
    rest = terms[:, -SAMPLED:].masked_fill(is_counted, 0).mean(1) * original.vocabulary
    return terms[:, :-SAMPLED].sum(1) + rest


def has_same_top_token(original: Scores, other: Scores) -> Tensor:
    """In 16 bits the original's best tokens often tie, and then any of them counts."""
    logprobs, ids = original.logprobs[:, :-SAMPLED], original.candidates[:, :-SAMPLED]
    is_best = logprobs == logprobs[:, :1]
    return torch.from_numpy((is_best & (ids == other.top_token[:, None])).any(1))


def _error_from_rounding(differences: Sequence[float]) -> float:
    """A fault in a few batches would widen the plain standard error enough to hide itself."""
    middle = median(differences)
    robust = _SIGMA_PER_MAD * median(abs(each - middle) for each in differences)
    return min(_standard_error(differences), robust / math.sqrt(BATCHES))


def agreement(recorded: Losses, served: Losses) -> Agreement:
    """Rounding moves each token's loss either way, and a fault moves the mean."""
    differences = [b - a for a, b in zip(recorded.batches, served.batches, strict=True)]
    difference = fmean(differences)
    tolerance = _ERRORS * _error_from_rounding(differences) + _SLACK
    return Agreement(
        perplexity=recorded.perplexity,
        difference=math.expm1(difference),
        tolerance=math.expm1(tolerance),
        agrees=abs(difference) <= tolerance,
    )
