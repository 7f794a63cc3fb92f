"""Quantized activations and packed weights, and the values that they stand for."""

from dataclasses import dataclass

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

    def take(self, shard: Shard) -> "Quantized":
        """One rank's part of a whole row."""
        groups = shard.groups(self.group_size)
        zero_point = None if self.zero_point is None else self.zero_point[:, groups]
        codes = self.codes[:, shard.columns]
        return Quantized(codes, self.scale[:, groups], zero_point, self.group_size, shard)

    def dequantize(self) -> Tensor:
        """Brevitas' fake-quantized value, rounded at the same two steps."""
        values = self.codes
        if self.zero_point is not None:
            values = values - spread(self.zero_point, self.group_size, self.shard)
        return values * spread(self.scale, self.group_size, self.shard)


@dataclass(frozen=True)
class PackedWeight:
    """Packed codes [rows, bytes], with scales and zero-points [rows, groups], for one shard.

    With groups along dimension 0 those are [groups, columns], and `row_group` indexes them.
    """

    spec: WeightSpec
    packed: Tensor
    scale: Tensor
    zero_point: Tensor | None
    shard: Shard
    row_group: Tensor | None = None

    def unpack(self, rows: slice | Tensor = slice(None)) -> Quantized:
        element = self.spec.element
        patterns = unpack(self.packed[rows], element.bits, self.shard.size)
        table = code_table(element, self.scale.dtype, self.packed.device)
        codes = table.index_select(0, patterns.flatten()).view(patterns.shape)
        at = rows if self.row_group is None else self.row_group[rows]
        zero_point = None if self.zero_point is None else self.zero_point[at]
        return Quantized(codes, self.scale[at], zero_point, self.spec.columns_per_scale, self.shard)

    def decode(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Exactly the weight that Brevitas multiplies by."""
        return self.unpack(rows).dequantize()


def mismatches(a: Tensor, b: Tensor) -> int:
    """How many elements differ. NaN equals NaN, since Brevitas can produce it too."""
    return int(torch.count_nonzero((a != b) & ~(a.isnan() & b.isnan())))
