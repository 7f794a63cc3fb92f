"""Lockstep's long, crowded, prefix and sampled workloads, as far as a client can run them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from ...errors import RefusedError
from ...lockstep.requests import Request, Sampling, reserved_tokens, text_tokens
from ...lockstep.workloads import plans
from ...lockstep.workloads.base import Coverage, EngineFacts, Plan, Prompts, position_limits
from .answers import Answer
from .client import ServerClient

# The requests of one wave are sent at once, after the last wave has been answered.
Waves = list[list[Request]]
# A client cannot time its requests to a step, so they decode for longer, and then overlap.
_MORE_TOKENS = 8
# The API does not give the size of a cache block. It is 16 on a GPU, but 128 on a CPU, and over
# 500 in some recurrent models. So `prefix` is planned for the first, and has a long prefix too.
_BLOCK_SIZE, _LONG_PREFIX = 16, 600
_LOWEST_BIAS = -100.0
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


def _assumed_facts(config: Any, max_model_len: int, max_logprobs: int) -> EngineFacts:
    """The plans read only the sizes and limits, and whether there is a prefix cache."""
    text = config.get_text_config()
    return EngineFacts(
        max_model_len=max_model_len,
        block_size=_BLOCK_SIZE,
        max_num_seqs=256,
        max_num_batched_tokens=max_model_len,
        enable_chunked_prefill=True,
        enable_prefix_caching=True,
        speculative=False,
        max_logprobs=max_logprobs,
        logprobs_mode="raw_logprobs",
        compiled=False,
        cudagraph_mode="NONE",
        limits=dict(position_limits(text, getattr(text, "sliding_window", None))),
    )


def _prefix(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    if isinstance(plan := plans.prefix(prompts, facts), str):
        return plan
    first, last = plan.requests[0], plan.requests[-1]
    shared = prompts.tokens(min(_LONG_PREFIX, facts.max_model_len - last.max_tokens - 2))
    more = (replace(each, tokens=shared + prompts.tokens(2)) for each in (first, last))
    # vLLM reports the cache hits of only the last prompt of a batch, so the long one comes last.
    return Plan([*plan.requests, *more])


def _sampled(prompts: Prompts, facts: EngineFacts) -> Plan | str:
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


def _sampled_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    draws, top_k = sum(len(answer.ids) for answer in answers), answers[0].sampling.top_k
    return Coverage(True, f"{draws:,} draws, all with a top-k of {top_k}")


def _long_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    length = max(len(answer.tokens) for answer in answers)
    beyond = [
        f"it did not pass {name}, {at:,}" for name, at in facts.limits.items() if at >= length
    ]
    return Coverage(True, f"a request of {length:,} tokens", beyond)


def _crowded_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    return Coverage(True, f"{len(answers)} requests, of which {len(waves[0])} were sent at once")


def _prefix_coverage(waves: Waves, answers: Sequence[Answer], facts: EngineFacts) -> Coverage:
    summary = f"{len(answers)} requests on shared prefixes"
    reported = [each.cached_tokens for each in answers if each.cached_tokens is not None]
    if not reported:
        gap = "only with --enable-prompt-tokens-details does a server say if they hit its cache"
        return Coverage(True, summary, [gap])
    if not any(reported):
        return Coverage(False, "the server reported no hit in its prefix cache")
    return Coverage(True, f"{summary}, with cache hits of up to {max(reported)} tokens")


@dataclass(frozen=True)
class ServerWorkload:
    plan: Callable[[Prompts, EngineFacts], Plan | str]
    coverage: Callable[[Waves, Sequence[Answer], EngineFacts], Coverage]
    # Whether the prompts' log-probabilities are asked for. vLLM then does not read its cache.
    echo: bool = True
    needs_batches: bool = False
    # A sound server may refuse its settings, as vLLM does min-p with speculative decoding.
    may_be_refused: bool = False


SERVER_WORKLOADS = {
    "long": ServerWorkload(plans.long, _long_coverage),
    "crowded": ServerWorkload(plans.crowded, _crowded_coverage, needs_batches=True),
    "prefix": ServerWorkload(_prefix, _prefix_coverage, echo=False),
    "sampled": ServerWorkload(_sampled, _sampled_coverage, echo=False, may_be_refused=True),
}


def _waves(plan: Plan, config: Any) -> Waves:
    # A decoded token that stands for an image would make the reference look for one.
    bias = dict.fromkeys(reserved_tokens(config), _LOWEST_BIAS)
    requests = [
        replace(
            each,
            max_tokens=each.max_tokens + _MORE_TOKENS,
            sampling=replace(each.sampling, logit_bias=bias),
        )
        for each in sorted(plan.requests, key=lambda each: each.arrival)
    ]
    return [list(wave) for _, wave in groupby(requests, lambda each: each.arrival)]


def run_workload(
    name: str, server: ServerClient, config: Any, max_model_len: int, seed: int
) -> tuple[list[Answer], Coverage]:
    workload, facts = SERVER_WORKLOADS[name], _assumed_facts(config, max_model_len, server.top)
    prompts = Prompts(text_tokens(config), (), random.Random(f"{seed} {name}"))
    plan = workload.plan(prompts, replace(facts, max_model_len=max_model_len - _MORE_TOKENS))
    if isinstance(plan, str):
        return [], Coverage(False, f"{plan} (the server's max_model_len is {max_model_len})")
    waves, server.was_throttled = _waves(plan, config), False
    try:
        answers = [answer for wave in waves for answer in server.answers(wave, workload.echo)]
    except RefusedError as error:
        if not workload.may_be_refused:
            raise
        return [], Coverage(False, str(error))
    if workload.needs_batches and server.was_throttled:
        why = "the server turned batches away, so their requests went one at a time"
        return answers, Coverage(False, why)
    return answers, workload.coverage(waves, answers, facts)
