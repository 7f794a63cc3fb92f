"""Multiplying by a narrow weight in a wider dtype."""

import torch
from torch import Tensor
from torch.nn.functional import linear

_WEIGHTS_PER_TILE = 1 << 20


def matmul_dtype(x: Tensor) -> torch.dtype:
    """What to multiply `x` in. float16 could overflow, and some CPUs only emulate bfloat16."""
    is_native = not x.is_cpu or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return x.dtype if x.dtype == torch.bfloat16 and is_native else torch.float32


def linear_by_tiles(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Widens the weight a tile at a time, into one buffer: the allocator would keep new ones."""
    rows = _WEIGHTS_PER_TILE // weight.shape[1] + 1
    output, tile = x.new_empty(*x.shape[:-1], len(weight)), x.new_empty(weight[:rows].shape)
    for columns, part in zip(output.split(rows, -1), weight.split(rows), strict=True):
        columns.copy_(linear(x, tile[: len(part)].copy_(part)))
    return output if bias is None else output + bias
