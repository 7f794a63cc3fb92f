"""Attention with quantized operands, rounded at the same steps as in Brevitas."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .tensors import Quantized

# From probabilities to their fake-quantized values.
QuantizeSoftmax = Callable[[Tensor], Tensor]
# The scores of this many queries are in memory at a time.
_QUERIES_PER_TILE = 256


@dataclass(frozen=True)
class QuantizedHeads:
    """Queries, keys or values after their quantizer. Each tensor is [tokens or 1, heads * n]."""

    output: Tensor
    codes: Tensor | None = None
    scale: Tensor | None = None
    zero_point: Tensor | None = None


def quantized_heads(result: Quantized | Tensor, tokens: int) -> QuantizedHeads:
    """`result` has a row for each head of each token. It is a tensor if there is no quantizer."""
    if isinstance(result, Tensor):
        return QuantizedHeads(result.reshape(tokens, -1))

    def by_token(rows: Tensor) -> Tensor:
        return rows if len(rows) == 1 else rows.reshape(tokens, -1)

    wide = result.widened()
    zero_point = None if wide.zero_point is None else by_token(wide.zero_point)
    values, codes, scale = map(by_token, (result.dequantize(), wide.codes, wide.scale))
    return QuantizedHeads(values, codes, scale, zero_point)


def latest_keys(positions: Tensor, counts: Tensor | int, length: int) -> Tensor:
    """[queries, keys]: whether a key is among the last `counts` up to a query's position."""
    behind = positions[:, None] - torch.arange(length, device=positions.device)
    return (behind >= 0) & (behind < counts)


def for_each_query_head(x: Tensor, heads: int) -> Tensor:
    """Repeats the heads of [..., heads, tokens, head size] for grouped-query attention."""
    return x if x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], dim=-3)


def attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, softmax: QuantizeSoftmax | None
) -> Tensor:
    """The tensors are [..., heads, tokens, head size], and `query` has been scaled.

    Brevitas rounds the scores and the probabilities to the dtype. Those roundings decide the codes
    of a quantized softmax, so they must not be fused away.
    """
    key, value = (for_each_query_head(x, query.shape[-3]) for x in (key, value))
    outputs = []
    for queries, seen in zip(
        query.split(_QUERIES_PER_TILE, -2), visible.split(_QUERIES_PER_TILE, -2), strict=True
    ):
        probabilities = (queries @ key.mT).masked_fill_(~seen, -torch.inf).softmax(-1)
        outputs.append((softmax(probabilities) if softmax else probabilities) @ value)
    return torch.cat(outputs, -2)
