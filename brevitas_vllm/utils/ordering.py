"""Joins several orders of some names into one."""

from collections.abc import Iterable


def merge_orders(sequences: Iterable[Iterable[str]]) -> list[str]:
    """One order for all names, in which a new name goes just before the next one that is known."""
    order: list[str] = []
    for sequence in sequences:
        known, new = set(order), list[str]()
        for name in sequence:
            if name not in known:
                new.append(name)
            elif new:
                index = order.index(name)
                order[index:index], new = new, []
        order += new
    return order
