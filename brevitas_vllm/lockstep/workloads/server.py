"""The plans and the proofs of the workloads, where a running server needs others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..recordings.requests import Request, Sampling
from . import lifecycle, plans
from .base import Coverage, EngineFacts, Plan, Prompts, fitted
from .invariant import ALONE, FROM_THE_CACHE, IN_A_CROWD
from .lifecycle import CERTAIN, PENALTIES, words_without_eos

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
    request: Request = field(default_factory=lambda: Request([]))

    @property
    def sampling(self) -> Sampling:
        return self.request.sampling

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


def decoded(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    """The API gives only the likeliest tokens, which says too little about a draw from all."""
    if isinstance(plan := lifecycle.decoded(prompts, facts), str):
        return plan
    sampling = Sampling(frequency_penalty=0.5)
    return Plan([replace(each, sampling=sampling) for each in plan.requests])


def _stopping(prompts: Prompts, facts: EngineFacts, least: int) -> Sampling:
    """The second token is certain until the first is allowed, whatever else the server bans."""
    stop, other = words_without_eos(prompts, facts, 2)
    bias = {stop: CERTAIN, other: CERTAIN / 2}
    return Sampling(logit_bias=bias, stop_token_ids=[stop], min_tokens=least)


def reused(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    """A client aborts a request by hanging up."""
    requests = [
        Request(prompts.tokens(20), None, 8, _stopping(prompts, facts, least), aborted_at=aborted)
        for least, aborted in ((1, None), (8, 0), (3, None), (8, 0)) * 2
    ]
    requests += [Request(prompts.tokens(20), arrival=1) for _ in range(8)]
    several = Sampling(2.0, top_k=max(1, facts.max_logprobs - _BEYOND_TOP_K), n=4)
    for seed in prompts.seed(), None:
        requests.append(Request(prompts.tokens(20), None, 8, replace(several, seed=seed), 1))
    return fitted(facts, Plan(requests))


def penalized(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    """The repetition penalty scales a logit, which no log-probability shows, so it is left out."""
    settings = [each for each in PENALTIES if each.repetition_penalty == 1]
    settings += [Sampling(presence_penalty=-2.0), Sampling(frequency_penalty=-1.0)]
    settings += [_stopping(prompts, facts, least) for least in (1, 5)]
    spelled = [word for word in prompts.spellings if word not in facts.eos_tokens]
    if len(spelled) > 1:
        bad, other = prompts.generator.sample(spelled, 2)
        settings.append(Sampling(logit_bias={bad: CERTAIN, other: CERTAIN / 2}, bad_words=[[bad]]))
    requests = [Request(prompts.tokens(4), None, _DRAWS, each) for each in settings * 4]
    return fitted(facts, Plan(requests))


def invariant(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    """A client cannot choose the chunks of a prompt."""
    probe = Request(prompts.tokens(min(_LONG_PREFIX, facts.max_model_len - 4)))
    crowd = [Request(prompts.tokens(1 + index % 9), arrival=1) for index in range(32)]
    requests = [
        replace(probe, variant=ALONE, cache_salt=ALONE),
        *crowd[:16],
        replace(probe, variant=IN_A_CROWD, cache_salt=IN_A_CROWD, arrival=1),
        *crowd[16:],
        replace(probe, variant=FROM_THE_CACHE, cache_salt=ALONE, arrival=2),
    ]
    return fitted(facts, Plan(requests))


def longest_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    length = max(len(answer.tokens) for answer in answers)
    gaps = ["it did not reach max_model_len; --positions goes further"]
    return Coverage(True, f"a request of {length:,} tokens", gaps * (length < facts.max_model_len))


def decoded_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    return Coverage(True, f"answers of {max(len(answer.ids) for answer in answers)} tokens")


def reused_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    aborted = sum(each.aborted_at is not None for each in waves[0])
    stopped = sum(len(each.ids) < each.request.max_tokens for each in answers)
    summary = (
        f"{aborted} requests hung up on and {stopped} stopped, and then {len(waves[1])} others"
    )
    return Coverage(bool(stopped), summary, ["the API does not show which slots they got"])


def penalized_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    used = dict.fromkeys(name for answer in answers for name in answer.sampling.processors)
    gaps = ["the repetition penalty needs logits, which the API does not give"]
    gaps += ["bad words need a tokenizer"] * ("bad_words" not in used)
    draws = sum(len(answer.ids) for answer in answers)
    return Coverage(True, f"{draws:,} tokens under {', '.join(used)}", gaps)


def invariant_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    return Coverage(True, "one request alone, in a crowd and from any prefix cache")


def text_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    return Coverage(True, f"{sum(each.prompt_length for each in answers):,} tokens of your text")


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
