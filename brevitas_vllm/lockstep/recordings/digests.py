"""A number for each row of a call, which shows whether two rows have the same bits."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

OUTPUT = "output"
# The names that calls have for their inputs, in the order in which a model computes them.
_INPUTS = "input", "query", "key", "value"
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@cache
def _factors(count: int) -> Tensor:
    """They are odd, so that a change of one value always changes the digest."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 62, (count,), generator=generator, device="cpu") | 1


def digest_of_each_row(tensor: Tensor) -> Tensor:
    words = tensor.flatten(1).contiguous().view(_WORDS[tensor.itemsize])
    return (words * _factors(words.shape[1])).sum(1)


def row_digests(call: Any) -> dict[str, Tensor]:
    tensors = {name: getattr(call, name, None) for name in (*_INPUTS, OUTPUT)}
    # A norm or an activation has several inputs, of which the first comes from the op before it.
    tensors["input"] = next(iter(getattr(call, "inputs", ())), tensors["input"])
    return {name: digest_of_each_row(each) for name, each in tensors.items() if each is not None}
