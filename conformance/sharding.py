"""Keeps the tests of one shard. Every machine computes the same division from the same tests."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import pytest

from brevitas_vllm.reports.schema import ShardOfRun
from brevitas_vllm.utils.shards import share_of

from .cases import CONTROL, case_of

# Roughly, in engines that run the short workload.
_WORKLOADS_COST, _OTHER_COST = 4, 0.01


def _unit(item: pytest.Item) -> str:
    """A control stays with its quantized cases, since their failure decides whether it runs."""
    case = case_of(item)
    return str(case.control) if case else item.name


def _costs(items: Sequence[pytest.Item]) -> dict[str, float]:
    costs: dict[str, dict[object, float]] = defaultdict(dict)
    for item in items:
        if case := case_of(item):
            cost = _WORKLOADS_COST if case.workloads or case.folder else 1
            costs[_unit(item)][case] = cost / 2 if case.table == CONTROL else cost
        else:
            costs[_unit(item)][None] = _OTHER_COST
    return {unit: sum(own.values()) for unit, own in costs.items()}


def keep_shard(items: list[pytest.Item], index: int, count: int) -> ShardOfRun:
    names = "\n".join(sorted(item.name for item in items))
    own = share_of(_costs(items), index, count)
    items[:] = [item for item in items if _unit(item) in own]
    selection = hashlib.sha256(names.encode()).hexdigest()[:16]
    return ShardOfRun(index=index, count=count, selection=selection)
