"""Spreads a workload's requests over some adapters and the base model."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import cycle

from ..recordings.requests import AdapterRequest, Request
from .base import EngineFacts, Plan


def _identity(request: Request) -> Hashable:
    return tuple(request.tokens) if request.variant else id(request)


def plan_with_adapters(
    planner: Callable[[EngineFacts], Plan | str],
    adapters: Sequence[AdapterRequest],
    facts: EngineFacts,
) -> Plan | str:
    """Neighbours get different ones, so batches mix them, and equal prefixes must not be shared."""
    if isinstance(plan := planner(facts), str):
        return plan
    choices = *adapters, None
    copies = [replace(plan.requests[0]) for _ in range(len(choices) - len(plan.requests))]
    requests = [*copies, *plan.requests]
    # A request that is listed twice, or in variants, must give equal answers, so it has one
    # adapter. The last request is often the longest, and gets the first adapter.
    chosen = dict(zip(dict.fromkeys(map(_identity, reversed(requests))), cycle(choices)))
    return replace(
        plan, requests=[replace(each, adapter=chosen[_identity(each)]) for each in requests]
    )
