"""Finds the rule, if there is one, that computes a weight's scales from the stored weight.

The rule gives what scales.py cannot recover by multiplying back: integer zero-points, the scales
that Brevitas recomputes from the weight in every call (as after AWQ), and the rounding of
power-of-two scales.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...numerics.specs import IntFormat, Rounding, WeightSpec
from .context import Dtypes
from .scales import Recovered, power_of_two, rounded, threshold_of


@dataclass(frozen=True)
class WeightScaleRule:
    """Brevitas' scale of a group, from its largest magnitude or from its range."""

    spec: WeightSpec
    minimum: float | None
    of_range: bool
    rounding: str | None  # to a power of two

    def _divisor(self, dtype: torch.dtype) -> Tensor:
        element = self.spec.element
        threshold = torch.tensor(threshold_of(element), dtype=dtype)
        if not self.rounding:
            return threshold
        if isinstance(element, IntFormat):
            return torch.tensor(2 ** (element.bits - element.signed), dtype=dtype)
        rounding = "floor" if self.spec.group_size else self.rounding
        return power_of_two(threshold.log2(), rounding, element)

    def scale(self, low: Tensor, high: Tensor, kept: torch.dtype, dtype: torch.dtype) -> Tensor:
        """The scale's magnitude, with the statistic taken in `kept` and the rest in `dtype`."""
        low, high, minimum = low.to(kept), high.to(kept), self.minimum or 0.0
        value = (high - low.clamp(max=0)).abs() if self.of_range else torch.maximum(-low, high)
        value = value.clamp_min(minimum)
        if self.rounding:
            value = power_of_two(value.log2().to(dtype), self.rounding, self.spec.element)
        return value.to(dtype).clamp_min(minimum) / self._divisor(dtype)


@dataclass(frozen=True)
class Match:
    rule: WeightScaleRule
    scale: Tensor  # as Brevitas computed it when it ran the model
    # Whether the exported scales match only with statistics taken in the export's dtype. Brevitas
    # then recomputes the scales from the weight in every call.
    recomputed: bool


def _rules(spec: WeightSpec, minimum: float | None) -> Iterator[WeightScaleRule]:
    midmax = [] if isinstance(spec.element, IntFormat) else ["midmax"]
    for of_range in (True, False) if spec.zero_point else (False,):
        for rounding in (None, "floor", "ceil", "round", *midmax):
            yield WeightScaleRule(spec, minimum, of_range, rounding)


def find_rule(
    groups: Tensor, scale: Tensor, spec: WeightSpec, minimum: float | None, dtypes: Dtypes
) -> Match | None:
    """`groups` is the weight as [rows, groups, size], and `scale` is [rows, groups]."""
    low, high = groups.amin(-1), groups.amax(-1)
    for kept in dict.fromkeys((dtypes.evaluated, dtypes.written)):
        for rule in _rules(spec, minimum):
            if torch.equal(rule.scale(low, high, kept, dtypes.written).float(), scale.abs()):
                evaluated = rule.scale(low, high, dtypes.evaluated, dtypes.evaluated)
                signed = torch.where(scale < 0, -evaluated, evaluated)
                return Match(rule, signed, recomputed=kept != dtypes.evaluated)
    return None


def recover_whole_zero_point(
    groups: Tensor,
    written: tuple[Tensor, Tensor],
    scale: Tensor,
    spec: WeightSpec,
    rounding: Rounding,
) -> Recovered:
    """Recovers the integer zero-point that Brevitas used in the model's dtype.

    `written` is the exported scale and zero-point. The export computed that zero-point in float32,
    and so may have rounded it the other way.
    """
    element, (written_scale, zero_point) = spec.element, written
    offset = -groups.amin(-1).clamp(max=0)

    def of(scale: Tensor) -> Tensor:
        return rounded(offset.to(scale.dtype) / scale + element.min_value, rounding, element)

    if torch.equal(of(written_scale), zero_point):
        return Recovered(of(scale))
    # GPTQ and similar algorithms store each weight at its quantized value. Any zero-point that
    # keeps the group's codes in range then reproduces it. This works only for narrow codes, because
    # the steps of wide ones come too near the dtype's precision.
    steps = groups.float() / scale.float()[..., None]
    whole = steps.round()
    least, most = element.min_value - whole.amin(-1), element.max_value - whole.amax(-1)
    fitted = zero_point.clamp(least, most)
    coarse = 2**element.bits * torch.finfo(scale.dtype).eps <= 0.25 and rounding == "half_even"
    on_grid = (steps - whole).abs().max() < 0.25 and (least <= most).all()
    if coarse and on_grid and (fitted - zero_point).abs().max() <= 1:
        return Recovered(fitted.to(scale.dtype))
    return Recovered(zero_point.to(scale.dtype), proven=False)
