"""Runs a workload on a server, in waves of requests."""

from dataclasses import replace
from itertools import groupby
from typing import Any

from ...errors import RefusedError
from ...lockstep.recordings.requests import reserved_tokens
from ...lockstep.workloads import TEXT, WORKLOADS
from ...lockstep.workloads.base import Coverage, EngineFacts, Plan, Prompts
from ...lockstep.workloads.server import Answer, Waves
from .client import ServerClient

# A client cannot time its requests to a step, so they decode for longer, and then overlap.
_MORE_TOKENS = 8


def _waves(plan: Plan, config: Any) -> Waves:
    # A decoded token that stands for an image would make the reference look for one.
    banned = reserved_tokens(config)
    requests = [
        replace(
            each, max_tokens=each.max_tokens + _MORE_TOKENS, sampling=each.sampling.banning(banned)
        )
        for each in sorted(plan.requests, key=lambda each: each.arrival)
    ]
    return [list(wave) for _, wave in groupby(requests, lambda each: each.arrival)]


def run_workload(
    name: str, server: ServerClient, config: Any, facts: EngineFacts, prompts: Prompts
) -> tuple[list[Answer], Coverage]:
    workload = WORKLOADS[name].on_server
    assert workload
    length, positions = facts.max_model_len - _MORE_TOKENS, facts.positions - _MORE_TOKENS
    plan = workload.plan(prompts, replace(facts, max_model_len=length, positions=positions))
    if isinstance(plan, str):
        limit = f" (the server's max_model_len is {facts.max_model_len})" * (name != TEXT)
        return [], Coverage(False, plan + limit)
    waves, server.was_throttled = _waves(plan, config), False
    server.spellings = prompts.spellings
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
