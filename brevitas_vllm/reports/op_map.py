"""Lays out the map of blocks by ops, for the page of `verify`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..utils.ordering import merge_orders
from .schema import OpResult

_BLOCK = re.compile(r"[\w.]*?\.(\d+)\.|(?: of block )(\d+)$")
_EXPERT = re.compile(r"experts\.\d+\.")


@dataclass(frozen=True)
class OpMap:
    columns: list[str]
    # By block and column, the ops there. A block's experts share their columns.
    rows: dict[int, dict[str, list[OpResult]]]
    others: list[OpResult]  # those outside the blocks, or in a vision tower


def op_map(ops: Sequence[OpResult]) -> OpMap:
    rows: dict[int, dict[str, list[OpResult]]] = {}
    others = []
    for op in ops:
        if op.in_tower or not (found := _BLOCK.search(op.place)):
            others.append(op)
            continue
        column = _EXPERT.sub("experts.", _BLOCK.sub("", op.place, count=1))
        column = re.sub(r"\bthe ", "", column)
        rows.setdefault(int(found[1] or found[2]), {}).setdefault(column, []).append(op)
    return OpMap(merge_orders(rows.values()), dict(sorted(rows.items())), others)
