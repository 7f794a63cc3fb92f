"""Scale search: for each group of a weight, the scale and zero-point with the least error."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...numerics.specs import Element, IntFormat
from ..presets import WeightFormat

# float16 still has four significant bits at this scale.
_LEAST_SCALE = 2.0**-20
# e4m3's normal numbers span 2**14.8. The layers that vLLM fuses must share one global scale, and
# the rest of that span allows for their differences.
_E4M3_SPAN = 2.0**9
_CANDIDATES = 12
# Without text, nothing tells which large weights matter, and clipping integers more does harm.
_LEAST_FACTOR_WITHOUT_TEXT = 0.925
# The search makes many passes over a tile of the weight, which should stay in a CPU's cache.
_TILE_ON_CPU, _TILE = 1 << 17, 1 << 26


def _to_significant_bits(values: Tensor, bits: int) -> Tensor:
    mantissa, exponent = values.frexp()
    return torch.ldexp((mantissa * 2**bits).round(), exponent - bits)


_RESTRICTED: dict[str, Callable[[Tensor], Tensor]] = {
    "power_of_two": lambda scale: scale.log2().round().exp2(),
    "e4m3": lambda scale: _to_significant_bits(scale, 4),
}


def nearest_codes(scaled: Tensor, element: Element) -> Tensor:
    """`scaled` is float32, and is overwritten."""
    scaled = scaled.clamp_(element.min_value, element.max_value)
    if isinstance(element, IntFormat):
        return scaled.round_()
    binade = (scaled.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = binade.mul_(2.0**-element.mantissa_bits).clamp_min_(2.0**element.min_step_exponent)
    return scaled.div_(step).round_().mul_(step)


def rounded(values: Tensor, element: Element, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    if zero_point is None:
        return nearest_codes(values / scale, element).mul_(scale)
    return nearest_codes(zero_point.addcdiv(values, scale), element).sub_(zero_point).mul_(scale)


def in_groups(matrix: Tensor, group_size: int | None) -> Tensor:
    """[rows, groups, size]. Zeros pad the last group, as in Brevitas."""
    size = group_size or matrix.shape[1]
    return torch.unflatten(pad(matrix, (0, -matrix.shape[1] % size)), 1, (-1, size))


@dataclass(frozen=True)
class Scales:
    """All are float32 [rows, groups, 1], and the model's dtype holds the first two exactly."""

    scale: Tensor
    zero_point: Tensor | None
    error: Tensor  # what rounding to nearest leaves, weighted by the columns' importance


def _factors(form: WeightFormat, has_text: bool) -> list[float]:
    """The multiples to try of the scale that just covers a group. Narrower codes clip more."""
    element = form.element
    if form.scales == "power_of_two":
        return [1.0, 0.5, 2.0]
    if isinstance(element, IntFormat):
        least, most = 1 - 1.2 / 2 ** (element.bits / 2), 1 + 1 / 2 ** (element.bits - 1)
        least = least if has_text else max(least, _LEAST_FACTOR_WITHOUT_TEXT)
    else:
        # A minifloat's steps are finer below its largest value, so a larger scale may fit better.
        least, most = 1 - 0.4 / 2**element.mantissa_bits, 1 + 1.1 / 2**element.mantissa_bits
    return torch.linspace(least, most, _CANDIDATES).tolist()


def _candidates(
    groups: Tensor, form: WeightFormat, dtype: torch.dtype, least: float, has_text: bool
) -> Iterator[tuple[Tensor, Tensor | None]]:
    element = form.element
    low, high = groups.amin(2, True).clamp_max(0), groups.amax(2, True).clamp_min(0)
    if form.has_zero_point:
        covering = (high - low) / element.max_value
    else:
        covering = torch.maximum(high, -low) / -element.min_value
    # Signed integers have one more negative code, and a signed scale gives it to the larger side.
    sign = torch.where(high > -low, -1, 1) if form.scales == "signed" else 1
    for factor in _factors(form, has_text):
        scale = (covering * factor).clamp_min(least)
        scale = sign * _RESTRICTED.get(form.scales, torch.clone)(scale).to(dtype).float()
        if form.has_zero_point:
            yield scale, nearest_codes((element.max_value - (high + low) / scale) / 2, element)
        else:
            yield scale, None


def _search_tile(
    groups: Tensor, importance: Tensor | None, form: WeightFormat, dtype: torch.dtype, least: float
) -> Scales:
    def error_with(scale: Tensor, zero_point: Tensor | None) -> Tensor:
        errors = rounded(groups, form.element, scale, zero_point).sub_(groups)
        # Large weights tend to matter most, so without importances, clipping them must cost more.
        costs = errors.abs_().pow_(3) if importance is None else errors.square_().mul_(importance)
        return costs.sum(2, keepdim=True)

    candidates = _candidates(groups, form, dtype, least, has_text=importance is not None)
    scales, zero_points = zip(*candidates, strict=True)
    errors = list(map(error_with, scales, zero_points))
    error, best = torch.cat(errors, 2).min(2, keepdim=True)
    zero_point = torch.cat(zero_points, 2).gather(2, best) if form.has_zero_point else None
    return Scales(torch.cat(scales, 2).gather(2, best), zero_point, error)


def search_scales(
    weight: Tensor, importance: Tensor | None, form: WeightFormat, dtype: torch.dtype
) -> Scales:
    """`weight` is float32, `importance` has a value for each column, and `dtype` is the model's."""
    least = _LEAST_SCALE
    if form.scales == "e4m3":
        largest = (
            float(weight.abs().max()) / form.element.max_value * max(_factors(form, has_text=True))
        )
        least = max(least, 1.125 * largest / _E4M3_SPAN)
    if importance is not None:
        importance = in_groups(importance[None], form.group_size)
    rows = (_TILE_ON_CPU if weight.is_cpu else _TILE) // weight.shape[1] + 1
    tiles = [
        _search_tile(in_groups(tile, form.group_size), importance, form, dtype, least)
        for tile in weight.split(rows)
    ]
    zero_points = [tile.zero_point for tile in tiles if tile.zero_point is not None]
    return Scales(
        torch.cat([tile.scale for tile in tiles]),
        torch.cat(zero_points) if zero_points else None,
        torch.cat([tile.error for tile in tiles]),
    )


def round_to_nearest(weight: Tensor, form: WeightFormat, scales: Scales) -> Tensor:
    groups = in_groups(weight, form.group_size)
    values = rounded(groups, form.element, scales.scale, scales.zero_point)
    return values.flatten(1)[:, : weight.shape[1]]
