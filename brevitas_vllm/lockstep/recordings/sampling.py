"""What is kept of a large model: a few rows of each step, and enough to check the others.

Every op but attention and a recurrent scan works row by row. So the same rows are kept at every
site, and the reference follows them through the model.
"""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...numerics.row_sums import RowSums

ROWS_PER_STEP = 8


@dataclass(frozen=True)
class RowSampling:
    seed: int
    # The layers that are recorded whole, and those of which only the output is.
    whole_calls: frozenset[str] = frozenset()
    whole_outputs: frozenset[str] = frozenset()
    # This is needed where attention or a scan reads a layer that is not recorded.
    whole_norms: bool = False

    def rows(self, step: int, count: int) -> Tensor:
        """Kernels go wrong most often at the ends of a batch, so both are among them."""
        if count <= ROWS_PER_STEP:
            return torch.arange(count)
        inner = random.Random(f"{self.seed} {step}").sample(range(1, count - 1), ROWS_PER_STEP - 2)
        return torch.tensor([0, *sorted(inner), count - 1])


@dataclass(frozen=True)
class Sample:
    """Goes with a call of which only some rows were kept."""

    count: int  # how many rows the call had
    index: Tensor  # which of them were kept
    whole_output: Tensor | None = None
    # For a linear layer or an all-reduce, these cover all of its rows.
    sums: RowSums | None = None
    # For a norm or an activation, how far each row is from the same op's result in a small batch.
    batch_dependence: Tensor | None = None
    # If the kept rows of the input are just the latest output, or that plus the residual stream,
    # how far each row is from being so.
    miswiring: Tensor | None = None
    # The `row_digests` of all rows, if the workload compares bits.
    digests: dict[str, Tensor] = field(default_factory=dict)
