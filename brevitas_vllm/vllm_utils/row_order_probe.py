"""Finds out where vLLM's loader puts each row of a weight, by loading row numbers in its place.

A model's `load_weights` may reorder the rows of a fused QKV or transpose a weight, and the layer's
`weight_loader` then picks this rank's rows. Probing both needs no table of what each model does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# No stored weight has this dtype, so a loader can tell a probe from a real tensor.
PROBE_DTYPE = torch.int64
# The bits from here on hold the probe's label.
_LABEL_SHIFT = 32


def row_order_probe(rows: int, columns: int, label: int = 0) -> Tensor:
    """A matrix that holds `2 * row + column`, as a view that takes almost no memory.

    Rows step by 2 and columns by 1, so that a transposed probe can be told from an unchanged one.
    The label tells which layer a probe was sent for, whatever name it arrives under.
    """
    numbers = torch.arange(2 * rows + columns, dtype=PROBE_DTYPE, device="cpu")
    return (numbers + (label << _LABEL_SHIFT)).as_strided((rows, columns), (2, 1))


def label_of(probe: Tensor) -> int:
    return int(probe[(0,) * probe.ndim]) >> _LABEL_SHIFT


def row_numbers(probe: Tensor) -> Tensor | None:
    """The original number of each row, or None if the probe's columns have moved too."""
    if probe.ndim != 2 or probe.dtype != PROBE_DTYPE or not probe.numel():
        return None
    first_column, first_row = probe[:, 0].cpu() % (1 << _LABEL_SHIFT), probe[0].cpu()
    in_order = torch.equal(first_row - first_row[0], torch.arange(len(first_row), device="cpu"))
    return first_column // 2 if in_order and not (first_column % 2).any() else None


def row_order(probe: Tensor) -> Tensor | None:
    """Like `row_numbers`, but also None unless every row is there exactly once."""
    numbers = row_numbers(probe)
    if numbers is None:
        return None
    complete = torch.equal(numbers.sort().values, torch.arange(len(numbers), device="cpu"))
    return numbers if complete else None


def rows_loaded(
    weight_loader: Callable[..., Any], numbers: Tensor, outputs: int, *shard_id: Any
) -> Tensor:
    """Which of a tensor's rows, given by their `numbers`, vLLM loads into each of `outputs`.

    It is -1 for an output that gets none: padding, or one that belongs to another `shard_id`.
    """
    parameter = nn.Parameter(numbers.new_zeros(outputs, 1), requires_grad=False)
    # Without an `input_dim`, a row-parallel layer's loader leaves the single column whole.
    vars(parameter).update(output_dim=0)
    # vLLM fills padding with zeros, so zero must not stand for a row.
    weight_loader(parameter, numbers[:, None] + 1, *shard_id)
    return parameter.data[:, 0] - 1
