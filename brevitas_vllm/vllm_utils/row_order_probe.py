"""Shows what a vLLM model does to a layer's tensors on their way from the file to the layer.

Some models reorder the rows of a fused QKV, or transpose a weight, and choose the tensors by name.
So marks go ahead of each layer: under the name `weight`, and under each of our own. All must arrive
with their rows in one order, or the layer is refused. That holds for a model in no table too.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..checkpoint.schema import Manifest

MARKS = torch.int64  # no stored tensor has it
REARRANGED = (
    "vLLM's model rearranges this layer's weight as it loads it, in a way that packed tensors "
    "cannot follow. Leave the layer in float, and export again."
)


def _marks(rows: int, columns: int) -> Tensor:
    """Twice the row plus the column, in a view that takes almost no memory."""
    numbers = torch.arange(2 * rows + columns, dtype=MARKS, device="cpu")
    return numbers.as_strided((rows, columns), (2, 1))


def is_transposed(marks: Tensor) -> bool:
    return row_order(marks) is None and marks.ndim == 2


def row_order(marks: Tensor) -> Tensor | None:
    """The row that each row was in the file, or None if more has happened to them than that."""
    if marks.ndim != 2 or not marks.numel():
        return None
    first, unmoved = marks[:, 0].cpu(), _marks(*marks.shape)
    columns_kept = torch.equal(marks[0].cpu() - first[0], unmoved[0])
    return first // 2 if columns_kept and torch.equal(first.sort().values, unmoved[:, 0]) else None


def with_marks(
    tensors: Iterable[tuple[str, Tensor]], manifest: Manifest
) -> Iterator[tuple[str, Tensor]]:
    waiting = set(manifest.layers)
    for name, tensor in tensors:
        if (owner := name.rpartition(".")[0]) in waiting:
            waiting.remove(owner)
            layer = manifest.layer(owner)
            for suffix, width in (layer.row_widths() | {"weight": layer.in_features}).items():
                yield f"{owner}.{suffix}", _marks(layer.out_features, width)
        yield name, tensor
