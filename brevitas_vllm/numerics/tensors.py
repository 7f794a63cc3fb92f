"""Quantized activations and packed weights, and the values that they stand for."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .packing import code_table, unpack
from .sharding import Shard
from .specs import WeightSpec


def expand_groups(per_group: Tensor, group_size: int | None, shard: Shard) -> Tensor:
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

    They cover only the columns and groups of `shard`. All three have the model's dtype, except with
    an input's `float32_scale`, and in the kernels' subclass for one-byte codes.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    group_size: int | None
    shard: Shard
    values: Tensor | None = None  # what `dequantize` gives, if that is known already

    def widened(self) -> "Quantized":
        """A copy with the codes in the model's dtype, and without the cached `values`."""
        return replace(self, values=None)

    def of_tokens(self, tokens: slice | Tensor) -> "Quantized":
        """Some of the rows. A scale that all rows share is kept."""

        def own(value: Any) -> Any:
            by_token = torch.is_tensor(value) and len(value) == len(self.codes)
            return value[tokens] if by_token else value

        return replace(self, **{name: own(value) for name, value in vars(self).items()})

    def take(self, shard: Shard) -> "Quantized":
        """One rank's part of a whole row."""
        groups = shard.groups(self.group_size)
        zero_point = None if self.zero_point is None else self.zero_point[:, groups]
        return replace(
            self,
            codes=self.codes[:, shard.columns],
            scale=self.scale[:, groups],
            zero_point=zero_point,
            shard=shard,
            values=None if self.values is None else self.values[:, shard.columns],
        )

    def dequantize(self) -> Tensor:
        """Brevitas' fake-quantized value, rounded at the same two steps."""
        if self.values is not None:
            return self.values
        values = self.widened().codes
        if self.zero_point is not None:
            values = values - expand_groups(self.zero_point, self.group_size, self.shard)
        return values * expand_groups(self.scale, self.group_size, self.shard)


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

    @property
    def has_whole_zero_points(self) -> bool:
        """Whether each zero-point is an integer in the codes' range. True if there are none."""
        if (points := self.zero_point) is None:
            return True
        element = self.spec.element
        return torch.equal(points, points.round().clamp(element.min_value, element.max_value))

    @property
    def has_mx_scales(self) -> bool:
        """Whether each scale is a power of two, and at most 1, as for MX weights of usual sizes."""
        return bool(((self.scale.float().frexp().mantissa == 0.5) & (self.scale <= 1)).all())

    @property
    def has_short_scales(self) -> bool:
        """Whether each scale has e4m3's four significant bits, and is at most 1, as for NVFP4."""
        is_short = (self.scale.float().frexp().mantissa * 16).frac() == 0
        return bool((is_short & (self.scale.abs() <= 1)).all())

    def take(self, rows: slice | Tensor) -> "PackedWeight":
        by_row = ("scale", "zero_point") if self.row_group is None else ("row_group",)
        tensors = {name: getattr(self, name) for name in ("packed", *by_row)}
        return replace(self, **{name: t[rows] for name, t in tensors.items() if t is not None})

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


def differing(ours: Tensor | None, theirs: Tensor | None) -> int:
    if ours is None or theirs is None:
        return int(ours is not theirs)
    return (
        mismatches(ours.cpu(), theirs.cpu())
        if ours.shape == theirs.shape
        else max(theirs.numel(), 1)
    )


def count_differences(actual: Quantized | None, whole: Quantized | None) -> dict[str, int]:
    """Counts the codes, scales and zero-points of the shard `actual` that differ from `whole`.

    `whole` covers either the same shard or the whole row.
    """
    if actual is None or whole is None:
        return {} if actual is whole else {"quantizers that are missing": 1}
    expected = whole if whole.shard == actual.shard else whole.take(actual.shard)
    return {
        "codes that differ": differing(actual.codes, expected.codes),
        "scales that differ": differing(actual.scale, expected.scale),
        "zero-points that differ": differing(actual.zero_point, expected.zero_point),
    }
