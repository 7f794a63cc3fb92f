"""`--bits`: chooses each layer's width and groups, for the least error within a budget."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...errors import RefusedError
from ...models.names import fused_with, with_all_experts
from ...numerics.specs import IntFormat, packed_width
from ...utils.progress import progress_bar
from ..presets import WeightFormat
from .layers import FloatLayers, finite_curvature
from .passes import Inputs, run_by_layer
from .samples import first_tokens
from .scales import search_scales
from .sensitivity import WeightSensitivity, sensitivities

_WIDTHS, _GROUP_SIZES = (2, 3, 4, 5, 6, 8), (None, 128, 64, 32)
# In bfloat16, a wider code plus a zero-point would round to another code.
_WIDEST_WITH_ZERO_POINT = 6
_ROWS = 48  # of a weight, on which each format is tried
_GRADIENT_SAMPLES, _GRADIENT_TOKENS, _CURVATURE_TOKENS = 8, 256, 4096


@dataclass(frozen=True)
class Option:
    size: int  # in bytes
    error: float


def formats_near(bits: float) -> list[WeightFormat]:
    """A width more than two bits below the budget is too rarely the best to be worth trying."""
    return [
        WeightFormat(IntFormat(width, signed), group_size, "signed" if signed else "positive")
        for width in _WIDTHS
        if width >= min(bits, _WIDTHS[-1]) - 2
        for group_size in _GROUP_SIZES
        for signed in (True, False)
        if signed or width <= _WIDEST_WITH_ZERO_POINT
    ]


def stored_size(shape: Sequence[int], form: WeightFormat, dtype: torch.dtype) -> int:
    rows, columns = shape
    per_row = math.ceil(columns / (form.group_size or columns)) * (1 + form.has_zero_point)
    return rows * (packed_width(columns, form.element.bits) + per_row * dtype.itemsize)


def unit_of(name: str) -> str:
    """Layers that one kernel call serves have one format: fused ones, and a block's experts."""
    return with_all_experts(fused_with(name))


def allocate(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, int]:
    """The index of each unit's option. All start at their smallest, which must fit the budget.

    It always takes the step that removes most error for each byte, of those that still fit.
    """
    chosen = {
        unit: min(range(len(own)), key=lambda at: (own[at].size, own[at].error))
        for unit, own in options.items()
    }
    room = budget - sum(options[unit][at].size for unit, at in chosen.items())
    steps: list[tuple[float, str, int, int]] = []

    def offer_steps(unit: str) -> None:
        now = options[unit][chosen[unit]]
        for at, option in enumerate(options[unit]):
            if option.size > now.size and option.error < now.error:
                slope = (option.error - now.error) / (option.size - now.size)
                heapq.heappush(steps, (slope, unit, chosen[unit], at))

    for unit in options:
        offer_steps(unit)
    while steps:
        _, unit, start, end = heapq.heappop(steps)
        more = options[unit][end].size - options[unit][start].size
        if chosen[unit] == start and more <= room:
            chosen[unit], room = end, room - more
            offer_steps(unit)
    return chosen


def _errors(
    weight: Tensor, sensitivity: WeightSensitivity, forms: Sequence[WeightFormat]
) -> Tensor:
    """Estimated from some rows, which are drawn by how much the output depends on them."""
    rows, columns = sensitivity.rows.double().cpu(), sensitivity.columns
    if not rows.any():
        return torch.zeros(len(forms), dtype=torch.float64)
    marks = (torch.arange(_ROWS) + 0.5) / _ROWS * rows.sum()
    drawn = weight[torch.searchsorted(rows.cumsum(0), marks).to(weight.device)].float()
    found = [search_scales(drawn, columns, form, weight.dtype).error.sum() for form in forms]
    return torch.stack(found).double().cpu() / _ROWS


def _without_text(weight: Tensor) -> WeightSensitivity:
    """Each weight's error then counts by its size relative to the layer's other weights."""
    rows, columns = (torch.ones(size, device=weight.device) for size in weight.shape)
    mean_square = weight.float().square().mean().clamp_min(1e-30)
    return WeightSensitivity(rows, columns * len(rows) / mean_square)


def _measured(
    layers: FloatLayers, names: Sequence[str], samples: Sequence[list[int]], work: Path
) -> dict[str, WeightSensitivity]:
    """Each column counts only with the share of its error that GPTQ will leave."""
    beginnings = [sample[:_GRADIENT_TOKENS] for sample in samples]
    found = sensitivities(
        layers, names, first_tokens(beginnings, _GRADIENT_SAMPLES * _GRADIENT_TOKENS), work
    )
    last: tuple[Inputs, Tensor] | None = None
    seen: set[str] = set()
    few = first_tokens(samples, _CURVATURE_TOKENS)

    def visit(name: str, inputs: Inputs) -> Iterator[Tensor]:
        nonlocal last
        if not (last and inputs.are(last[0])):
            curvature = finite_curvature(name, ((x, None) for x in inputs.own))
            last = inputs, curvature.importance / curvature.mean_square
        if name not in seen:
            seen.add(name)
            found[name].columns *= last[1]
            progress.update()
        return map(layers.forward(name), inputs.own)

    with progress_bar(names, "Weighing columns", "layer") as progress:
        run_by_layer(layers.model, names, few, layers.device, visit)
    return found


def choose_formats(
    layers: FloatLayers,
    names: Sequence[str],
    bits: float,
    samples: Sequence[list[int]] | None,
    work: Path,
) -> dict[str, WeightFormat]:
    forms, dtype = formats_near(bits), layers.model.dtype
    shapes = {name: layers.model.get_submodule(name).weight.shape for name in names}
    sizes: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(forms), dtype=torch.int64))
    for name, shape in shapes.items():
        sizes[unit_of(name)] += torch.tensor([stored_size(shape, each, dtype) for each in forms])
    weights = sum(shape.numel() for shape in shapes.values())
    if (least := 8 * sum(int(each.min()) for each in sizes.values()) / weights) > bits:
        raise RefusedError(
            f"--bits {bits:g} is too few. With their scales, this model's weights need at least "
            f"{math.ceil(least * 100) / 100}."
        )
    measured = _measured(layers, names, samples, work) if samples else {}
    errors: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(forms), dtype=torch.float64))
    for name in progress_bar(names, "Trying formats", "layer"):
        weight = layers.weight(name)
        errors[unit_of(name)] += _errors(weight, measured.get(name) or _without_text(weight), forms)
    options = {
        unit: list(map(Option, sizes[unit].tolist(), errors[unit].tolist())) for unit in sizes
    }
    chosen = allocate(options, math.floor(bits * weights / 8))
    return {name: forms[chosen[unit_of(name)]] for name in names}
