"""The plans and the proofs of the workloads, where a running server needs others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..recordings.requests import Request, Sampling
from . import plans
from .base import Coverage, EngineFacts, Plan, Prompts

# The requests of one wave are sent at once, after the last wave has been answered.
Waves = list[list[Request]]
# The API does not give the size of a cache block. It is 16 on a GPU, but 128 on a CPU, and over
# 500 in some recurrent models. So `prefix` is planned for the first, and has a long prefix too.
_LONG_PREFIX = 600
# The settings of `sampled`, each with its number of requests. A wrong temperature needs most draws.
_SAMPLINGS = (
    (Sampling(0.5), 32),
    (Sampling(2.0), 8),
    (Sampling(1.0, min_p=0.5), 8),
    (Sampling(1.0, top_p=0.6), 8),
)
_DRAWS, _LEAST_TOP_K = 16, 2
# The server also returns this many tokens after the top k, to show what it has cut off.
_BEYOND_TOP_K = 2


@dataclass(frozen=True)
class Answer:
    """One request's log-probabilities. Both tensors have a row for each of the last `tokens`.

    The first column is the token at that position, and the others are the likeliest ones.
    """

    tokens: list[int]  # the prompt, and then the decoded tokens
    prompt_length: int
    ids: Tensor
    logprobs: Tensor
    cached_tokens: int | None = None  # It is None if the server does not say.
    sampling: Sampling = field(default_factory=Sampling)

    @property
    def positions(self) -> Tensor:
        return torch.arange(len(self.tokens) - len(self.ids), len(self.tokens))


@dataclass(frozen=True)
class OnServer:
    """A workload as far as a client of the API can run it."""

    plan: Callable[[Prompts, EngineFacts], Plan | str]
    coverage: Callable[[Waves, Sequence[Answer], EngineFacts], Coverage]
    # Whether the prompts' log-probabilities are asked for. vLLM then does not read its cache.
    echo: bool = True
    needs_batches: bool = False
    # A sound server may refuse its settings, as vLLM does min-p with speculative decoding.
    may_be_refused: bool = False


def prefix(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    if isinstance(plan := plans.prefix(prompts, facts), str):
        return plan
    first, last = plan.requests[0], plan.requests[-1]
    shared = prompts.tokens(min(_LONG_PREFIX, facts.max_model_len - last.max_tokens - 2))
    more = (replace(each, tokens=shared + prompts.tokens(2)) for each in (first, last))
    # vLLM reports the cache hits of only the last prompt of a batch, so the long one comes last.
    return Plan([*plan.requests, *more])


def sampled(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    if facts.max_model_len < 2 + _DRAWS:
        return "its requests are too long"
    if (top_k := facts.max_logprobs - _BEYOND_TOP_K) < _LEAST_TOP_K:
        return f"it needs a --max-logprobs of {_LEAST_TOP_K + _BEYOND_TOP_K} or more"

    def request(sampling: Sampling) -> Request:
        sampling = replace(sampling, top_k=top_k)
        return Request(prompts.tokens(2), max_tokens=_DRAWS, sampling=sampling)

    requests = [request(each) for each, count in _SAMPLINGS for _ in range(count)]
    # Twins have the same prompt and seed. One runs alone, and then two share a batch.
    twin = request(Sampling(2.0, seed=prompts.seed()))
    return Plan([*requests, *(replace(twin, arrival=at) for at in (1, 2, 2))])


def sampled_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    draws, top_k = sum(len(answer.ids) for answer in answers), answers[0].sampling.top_k
    return Coverage(True, f"{draws:,} draws, all with a top-k of {top_k}")


def long_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    length = max(len(answer.tokens) for answer in answers)
    beyond = [
        f"it did not pass {name}, {at:,}" for name, at in facts.limits.items() if at >= length
    ]
    return Coverage(True, f"a request of {length:,} tokens", beyond)


def crowded_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    return Coverage(True, f"{len(answers)} requests, of which {len(waves[0])} were sent at once")


def prefix_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    summary = f"{len(answers)} requests on shared prefixes"
    reported = [each.cached_tokens for each in answers if each.cached_tokens is not None]
    if not reported:
        gap = "only with --enable-prompt-tokens-details does a server say if they hit its cache"
        return Coverage(True, summary, [gap])
    if not any(reported):
        return Coverage(False, "the server reported no hit in its prefix cache")
    return Coverage(True, f"{summary}, with cache hits of up to {max(reported)} tokens")
