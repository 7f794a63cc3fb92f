"""How the ranks of an engine come to one choice."""

from typing import Any, TypeVar

import torch

T = TypeVar("T")


def of_each_rank(value: T, group: Any) -> list[T]:
    """A collective. Every rank must reach it, even one on which a reload has failed."""
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values
