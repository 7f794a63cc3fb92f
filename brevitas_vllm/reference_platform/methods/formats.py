"""Decodes the weights of these methods, and quantizes activations as vLLM's GPU kernels do.

None of this is shared with the reference, which would otherwise be its own oracle.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_FP8, _FP8_MAX = torch.float8_e4m3fn, 448.0
_SMALLEST_FP8_SCALE = 1 / (_FP8_MAX * 512)
_FP4 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
NVFP4_GROUP, MXFP4_GROUP = 16, 32


def require_whole_groups(columns: int, group_size: int) -> None:
    """vLLM's loaders would give such a rank the scales of other columns.

    A `group_size` of -1 stands for one scale per row.
    """
    if columns % group_size:
        raise ValueError(
            f"A rank has {columns} input columns, which cuts through a group of {group_size}. "
            "Use another tensor-parallel size."
        )


def unpacked(words: Tensor, bits: int, dim: int = -1) -> Tensor:
    """Unsigned codes. Each word has its first one in its lowest bits."""
    shifts = torch.arange(0, 8 * words.itemsize, bits, dtype=words.dtype)
    codes = (words.movedim(dim, -1)[..., None] >> shifts) & ((1 << bits) - 1)
    return codes.flatten(-2).movedim(-1, dim)


def packed(codes: Tensor, bits: int, dim: int = -1) -> Tensor:
    fields = torch.unflatten(codes.movedim(dim, -1), -1, (-1, 32 // bits))
    shifted = fields.bitwise_left_shift(torch.arange(0, 32, bits, dtype=torch.int32))
    return shifted.sum(-1, dtype=torch.int32).movedim(-1, dim)


def times_groups(codes: Tensor, scale: Tensor, zero_point: Tensor | int = 0) -> Tensor:
    """`scale` has a column for each group of the codes' columns."""
    offset = zero_point[..., None] if isinstance(zero_point, Tensor) else zero_point
    groups = torch.unflatten(codes.float(), -1, (scale.shape[-1], -1))
    return ((groups - offset) * scale.float()[..., None]).flatten(-2)


def times_blocks(codes: Tensor, scale: Tensor, rows: int, columns: int) -> Tensor:
    """The last block of each dimension may be cut short."""
    each = scale.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return codes.float() * each[: codes.shape[0], : codes.shape[1]]


def from_fp4(pairs: Tensor, scale: Tensor) -> Tensor:
    """MXFP4 stores a scale as its biased exponent, and NVFP4 as a float."""
    values = torch.tensor([*_FP4, *(-each for each in _FP4)])[unpacked(pairs, 4).long()]
    is_exponent = scale.dtype == torch.uint8
    return times_groups(values, (scale.float() - 127).exp2() if is_exponent else scale)


def to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() * scale.reciprocal()).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8)


def fp8_by_groups(x: Tensor, size: int) -> Tensor:
    groups = torch.unflatten(pad(x.float(), (0, -x.shape[1] % size)), 1, (-1, size))
    scale = (groups.abs().amax(2, keepdim=True) / _FP8_MAX).clamp_min(_SMALLEST_FP8_SCALE)
    return (to_fp8(groups, scale).float() * scale).flatten(1)[:, : x.shape[1]]


def fake_int8(
    x: Tensor, scale: Tensor | None = None, zero_point: Tensor | None = None, *, signed: bool = True
) -> Tensor:
    """Without a `scale`, each token gets its own, and also a zero-point unless it is `signed`."""
    x = x.float()
    if scale is None:
        low, high = x.aminmax(dim=-1, keepdim=True)
        scale = torch.maximum(-low, high) / 127 if signed else (high - low) / 255
        scale = scale.clamp_min(torch.finfo(torch.float32).tiny)
        zero_point = None if signed else (-128 - low / scale).round()
    offset = 0 if zero_point is None else zero_point
    return (((x / scale).round() + offset).clamp(-128, 127) - offset) * scale


def _nearest_fp4(x: Tensor) -> Tensor:
    step = x.abs().log2().floor().clamp(0, 2).exp2() / 2
    return ((x / step).round() * step).clamp(-6, 6)


def fake_nvfp4(x: Tensor, global_scale: Tensor) -> Tensor:
    """As in vLLM's kernels, the global scale multiplies the values before they are rounded."""
    groups = torch.unflatten(x.float(), -1, (-1, NVFP4_GROUP))
    largest = groups.abs().amax(-1, keepdim=True)
    scale = (largest / 6 * global_scale).clamp_max(_FP8_MAX).to(_FP8).float() / global_scale
    return (_nearest_fp4(groups / scale).nan_to_num() * scale).flatten(-2)


def fake_mxfp4(x: Tensor) -> Tensor:
    """A group's largest value is rounded to FP4's precision before its exponent is taken."""
    groups = torch.unflatten(x.float(), -1, (-1, MXFP4_GROUP))
    mantissa, exponent = groups.abs().amax(-1, keepdim=True).frexp()
    scale = (exponent - 3 + (mantissa >= 0.875)).clamp_min(-126).float().exp2()
    return (_nearest_fp4(groups / scale) * scale).flatten(-2)
