"""Quantized activations and packed weights, and the values that they stand for."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..sharding import Shard
from .packing import code_table, unpack
from .specs import WeightSpec


def spread(per_group: Tensor, group_size: int | None, shard: Shard) -> Tensor:
    """Make one value for each of a shard's groups broadcast over the shard's columns."""
    if per_group.numel() == 1:
        return per_group.reshape(())  # a scalar, which leaves the other operand's dtype alone
    if group_size is None or per_group.shape[1] == 1:
        return per_group
    skipped = shard.start % group_size
    return per_group.repeat_interleave(group_size, dim=1)[:, skipped : skipped + shard.size]


@dataclass(frozen=True)
class Quantized:
    """Codes [rows, columns] as numbers, with scales and zero-points [rows or 1, groups].

    They cover only the columns and groups of `shard`. All three have the model's dtype, but for
    an input's `float32_scale`.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    group_size: int | None
    shard: Shard

    def dequantize(self) -> Tensor:
        """Brevitas' fake-quantized value, rounded at the same two steps."""
        values = self.codes
        if self.zero_point is not None:
            values = values - spread(self.zero_point, self.group_size, self.shard)
        return values * spread(self.scale, self.group_size, self.shard)


@dataclass(frozen=True)
class PackedWeight:
    """Packed codes [rows, bytes], with scales and zero-points [rows, groups], for one shard."""

    spec: WeightSpec
    packed: Tensor
    scale: Tensor
    zero_point: Tensor | None
    shard: Shard

    def rows(self, rows: slice) -> "PackedWeight":
        zero_point = None if self.zero_point is None else self.zero_point[rows]
        return replace(
            self, packed=self.packed[rows], scale=self.scale[rows], zero_point=zero_point
        )

    def unpack(self) -> Quantized:
        element = self.spec.element
        patterns = unpack(self.packed, element.bits, self.shard.size)
        table = code_table(element, self.scale.dtype, self.packed.device)
        codes = table.index_select(0, patterns.flatten()).view(patterns.shape)
        return Quantized(codes, self.scale, self.zero_point, self.spec.group_size, self.shard)

    def decode(self) -> Tensor:
        """Exactly the weight that Brevitas multiplies by."""
        return self.unpack().dequantize()


def mismatches(a: Tensor, b: Tensor) -> int:
    """How many elements differ. NaN equals NaN, since Brevitas can produce it too."""
    return int(torch.count_nonzero((a != b) & ~(a.isnan() & b.isnan())))
