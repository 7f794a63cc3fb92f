"""How small a fault the comparison could have seen, found by planting one in the reference."""

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass

from ...lockstep.references.reference import Reference
from ...models.names import block_of, expert_of, in_tower
from .scoring import ScaleFault, Scorer
from .spread import MOST_NOISY_RUNS, Spread

# The powers of two from about a millionth to 100%.
_SIZES = [2.0**exponent for exponent in range(-20, 1)]


@dataclass(frozen=True)
class ServerSensitivity:
    """The smallest scale faults that were seen. None means that not even the largest was."""

    layer: str
    in_one_layer: float | None
    in_every_layer: float | None

    @property
    def sees_a_fault(self) -> bool:
        return bool(self.in_one_layer or self.in_every_layer)

    def __str__(self) -> str:
        def seen(size: float | None) -> str:
            return f"from {100 * size:.3g}%" if size else "not even at 100%"

        return (
            f"an error in half of a layer's scales shows {seen(self.in_one_layer)} in {self.layer} "
            f"alone, and {seen(self.in_every_layer)} in every layer"
        )


def _smallest_seen(spread: Spread, scorer: Scorer, paths: Collection[str]) -> float | None:
    def is_seen(size: float) -> bool:
        # A faulty engine rounds too, so this run has noise, from a seed that the bound has not had.
        scores = scorer.scores(spread.answers, MOST_NOISY_RUNS, ScaleFault(paths, size))
        findings = list(spread.compare(scores))
        # A maximum may fail by a rare flip, which would be taken for the fault.
        medians = [finding for finding in findings if finding.is_median]
        return not all(finding.distance.ok for finding in medians or findings)

    index = bisect_left(_SIZES, True, key=is_seen)
    return _SIZES[index] if index < len(_SIZES) else None


def measure_sensitivity(reference: Reference, spread: Spread, scorer: Scorer) -> ServerSensitivity:
    layers = {path: reference.layers[ref.name] for path, ref in reference.modules.items()}
    layers = {path: layer for path, layer in layers.items() if not in_tower(path)} or layers
    layers = {path: layer for path, layer in layers.items() if layer.kind == "linear"} or layers
    middle = max(map(block_of, layers)) / 2

    def preference(path: str) -> tuple[bool, float, int]:
        """The widest input in the middle block is usually that of the MLP's down projection."""
        return expert_of(path) is None, -abs(block_of(path) - middle), layers[path].in_features

    one = max(layers, key=preference)
    sizes = (_smallest_seen(spread, scorer, paths) for paths in ({one}, layers))
    return ServerSensitivity(layers[one].name, *sizes)
