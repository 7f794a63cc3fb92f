"""Splits a run into shards that need not know of each other."""

import argparse
import re
from collections.abc import Mapping
from typing import Any


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is no shard from 1/N to N/N")
    return int(found[1]), int(found[2])


SHARD: dict[str, Any] = {"type": _shard, "metavar": "I/N", "help": "run only this one of N parts"}


def share_of(costs: Mapping[str, float], index: int, count: int) -> set[str]:
    """The units of shard `index`, from 1. Each goes to the lightest shard, the costliest first."""
    loads, own = [0.0] * min(count, len(costs)), set()
    for unit in sorted(costs, key=lambda unit: (-costs[unit], unit)):
        lightest = loads.index(min(loads))
        loads[lightest] += costs[unit]
        own |= {unit} if lightest == index - 1 else set()
    return own
