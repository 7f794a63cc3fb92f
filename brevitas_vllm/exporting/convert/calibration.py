"""Finds the experts that calibration never reached. Brevitas' export does not record them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from ...checkpoint.schema import Layer
from ...models.names import expert_of
from ...refusals import REFUSALS
from .context import ConvertContext
from .scales import threshold_of

# A scale that was divided and stored in bfloat16 may be off by this much.
_TOLERANCE = 2**-7


def _statistics(layer: Layer, extras: Mapping[str, Tensor]) -> Iterator[float]:
    """The value behind each of the layer's static scales. Brevitas starts it at 1."""
    for side, spec in layer.scheme.activations.items():
        if not spec.dynamic:
            yield abs(float(extras[f"{layer.name}.{side}_scale"])) * threshold_of(spec.element)


def _is_power_of_two(value: float) -> bool:
    return math.isclose(value, 2 ** round(math.log2(value)), rel_tol=_TOLERANCE)


def check_experts_were_calibrated(
    layers: Sequence[Layer], extras: Mapping[str, Tensor], context: ConvertContext
) -> None:
    """An expert counts as never reached if all of its static scales have their initial value."""
    statistics = {layer.name: list(_statistics(layer, extras)) for layer in layers}
    experts: dict[str, list[str]] = defaultdict(list)
    for name, values in statistics.items():
        if values and expert_of(name) is not None:
            experts[name.rpartition(".")[0]].append(name)

    def is_initial(name: str) -> bool:
        return all(math.isclose(value, 1, rel_tol=_TOLERANCE) for value in statistics[name])

    missed = [name for names in experts.values() if all(map(is_initial, names)) for name in names]
    # If scales are restricted to powers of two, a calibrated one is often 1 as well.
    if missed and not all(_is_power_of_two(v) for values in statistics.values() for v in values):
        raise REFUSALS["never-reached"].error(missed[0], count=len(missed))
    for name in missed:
        context.note(name, "Assumed that calibration reached each expert whose statistics are 1")
