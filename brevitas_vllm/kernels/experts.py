"""What a block of experts runs around its matmuls, on any device."""

from torch import Tensor

from .base import Routing


def multiply_pairs(x: Tensor, factors: Tensor, routing: Routing) -> Tensor:
    """Multiplies each pair's row of `x` by its expert's row of `factors`, as Brevitas does.

    `x` has a row for each token or for each pair. The last row of `factors` is for other ranks.
    """
    own = factors.index_select(0, routing.expert_of_pair)
    return (x[:, None] * own.unflatten(0, (len(x), -1))).flatten(0, 1)
