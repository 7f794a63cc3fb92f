"""Batch invariance: a token's result has the same bits, whatever else is in its batch.

A float sum depends on its order, and a library chooses that order by the size of the batch.
"""

import os
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

VARIABLE = "VLLM_BATCH_INVARIANT"
# A CPU pays for each row that pads a batch, and an accelerator for each call.
_CPU_ROWS, _ACCELERATOR_ROWS = 16, 256


def wants_invariance() -> bool:
    """Reads vLLM's variable as vLLM does. The kernels must also run where there is no vLLM."""
    return bool(int(os.environ.get(VARIABLE, "0")))


def in_equal_batches(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Calls `function` on a fixed number of rows at a time, so that it always takes one path."""
    size = _CPU_ROWS if x.is_cpu else _ACCELERATOR_ROWS
    padded = torch.cat([x, x.new_zeros(-len(x) % size, *x.shape[1:])])
    return torch.cat([function(rows) for rows in padded.split(size)])[: len(x)]


def served_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear` on [tokens, features], which is batch-invariant if that is wanted."""
    if not wants_invariance():
        return linear(x, weight, bias)
    return in_equal_batches(lambda rows: linear(rows, weight, bias), x)
