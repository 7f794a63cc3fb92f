"""Spreads a workload's requests over some adapters and the base model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle

from ..recordings.requests import AdapterRequest
from .base import EngineFacts, Plan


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
    # A request that is listed twice must give equal answers, so it has one adapter. The last
    # request is often the longest, and gets the first adapter.
    chosen = dict(zip(dict.fromkeys(map(id, reversed(requests))), cycle(choices)))
    return replace(plan, requests=[replace(each, adapter=chosen[id(each)]) for each in requests])
