"""One layer's tensors in compressed-tensors' format, with Brevitas' own codes and scales."""

import torch
from compressed_tensors.compressors import BaseCompressor
from torch import Tensor

from ...numerics.tensors import PackedWeight, expand_groups
from ...refusals import REFUSALS
from .config import library_scheme
from .schemes import WeightArgs


def _regrouped(per_group: Tensor, weight: PackedWeight, group_size: int | None) -> Tensor:
    """Gives each new group the value of the group of Brevitas that it lies in."""
    if group_size is None:
        return per_group
    starts = torch.arange(0, weight.shard.size, group_size)
    return per_group[:, starts // (weight.spec.group_size or weight.shard.size)]


def _compressed(state: dict[str, Tensor], args: WeightArgs) -> dict[str, Tensor]:
    scheme = library_scheme(args)
    return dict(BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme))


def compress_nvfp4(
    weight: PackedWeight, args: WeightArgs, global_scale: float
) -> dict[str, Tensor]:
    """The tensors by their suffixes. Kernels take only positive scales, so codes get the signs."""
    signs = expand_groups(weight.scale.sign(), weight.spec.group_size, weight.shard)
    codes = (weight.unpack().codes * signs).float()
    scale = (weight.scale.abs().double() * global_scale).to(torch.float8_e4m3fn)
    return {
        **_compressed({"weight": codes, "weight_scale": torch.ones(scale.shape)}, args),
        "weight_scale": scale,
        "weight_global_scale": torch.tensor([global_scale], dtype=torch.float32),
    }


def compress(name: str, weight: PackedWeight, args: WeightArgs) -> dict[str, Tensor]:
    """The tensors by their suffixes."""
    if not weight.has_whole_zero_points:
        raise REFUSALS["ct-fractional-zero-point"].error(name)
    scale = _regrouped(weight.scale, weight, args.group_size)
    # The compressor quantizes what it is given, and dividing a 16-bit weight by its scale can give
    # another code. So it gets the weight in units of the scale, and a scale of one.
    state = {"weight": weight.unpack().codes.float(), "weight_scale": torch.ones(scale.shape)}
    if not args.symmetric:
        points = torch.zeros_like(weight.scale) if weight.zero_point is None else weight.zero_point
        state["weight"] -= expand_groups(points, weight.spec.group_size, weight.shard)
        # Shifting the zero-points into the signed range makes the compressor shift the codes too.
        shift = 0 if weight.spec.element.min_value < 0 else 1 << args.num_bits - 1
        points = _regrouped(points, weight, args.group_size).int() - shift
        state["weight_zero_point"] = points.to(torch.int8)
    return {**_compressed(state, args), "weight_scale": scale}
