"""What Brevitas does to a layer's input before quantizing it: rotations and multipliers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .sharding import Shard
from .specs import Rotation, Transform


def rotate(x: Tensor, spec: Rotation, matrix: Tensor) -> Tensor:
    """Brevitas' `matmul_hadU` on each block of [tokens, columns], rounding at the same steps."""
    if spec.padded_width:
        x = pad(x, (0, spec.padded_width - x.shape[1]))
    blocks, run = x, 1
    while run * spec.order < spec.size:
        first, second = blocks.reshape(-1, 2, run).unbind(1)
        blocks, run = torch.stack([first + second, first - second], dim=1), 2 * run
    if spec.order > 1:
        blocks = matrix[None].to(x.dtype) @ blocks.reshape(-1, spec.order, run)
    return blocks.reshape(x.shape) / torch.tensor(spec.size, device="cpu").float().sqrt()


def transform(x: Tensor, spec: Transform, tensor: Tensor) -> Tensor:
    """`tensor` is a rotation's Hadamard matrix, or a multiplier's factors for these columns."""
    return rotate(x, spec, tensor) if isinstance(spec, Rotation) else x * tensor


def needs_whole_row(transforms: Sequence[Transform], shard: Shard) -> bool:
    """Whether some rotation mixes columns of different ranks, or moves their boundaries."""
    rotations = [spec for spec in transforms if isinstance(spec, Rotation)]
    return shard.ranks > 1 and any(spec.padded_width or shard.cuts(spec.size) for spec in rotations)
