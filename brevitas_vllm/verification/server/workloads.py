"""Runs a workload on a server, in waves of requests."""

import random
from dataclasses import replace
from itertools import groupby
from typing import Any

from ...errors import RefusedError
from ...lockstep.recordings.requests import reserved_tokens, text_tokens
from ...lockstep.workloads import WORKLOADS
from ...lockstep.workloads.base import Coverage, Plan, Prompts, assumed_facts
from ...lockstep.workloads.server import Answer, Waves
from .client import ServerClient

# A client cannot time its requests to a step, so they decode for longer, and then overlap.
_MORE_TOKENS = 8
_LOWEST_BIAS = -100.0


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
    workload, facts = WORKLOADS[name].on_server, assumed_facts(config, max_model_len, server.top)
    assert workload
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
