"""A layer of which the engine has shown nothing, so that it is part of the op around it."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...checkpoint.schema import Layer
from ...numerics.widening import linear_by_tiles
from ..findings import Finding
from ..ops import LINEAR
from ..recordings.engine_run import EngineRun
from ..reference_pass import ReferencePass
from ..references.precise import ops_behind, set_ops_behind
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import Site


class LayerWeight:
    """A layer as a plain matmul in any dtype, without its activation quantizers and transforms."""

    def __init__(self, layer: Layer, reference: Reference, device: torch.device) -> None:
        self._layer, self._reference, self._device = layer, reference, device

    @cached_property
    def bias(self) -> Tensor | None:
        return self._weight_and_bias()[1]

    def _weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        """The fake-quantized values, which a Brevitas layer shows only when it runs."""
        x = torch.ones(1, self._layer.in_features, dtype=self._reference.model.dtype)
        x = torch.zeros(1, 1, dtype=torch.int64) if self._layer.kind == "embedding" else x
        result = self._reference.evaluator(self._layer.name, self._device)(x.to(self._device), None)
        return result.weight.cpu(), None if result.bias is None else result.bias.cpu()

    def __call__(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        weight, bias = self._weight_and_bias()  # Keeping it would hold the whole model.
        if self._layer.kind == "embedding":
            return weight[x[:, 0]].to(dtype)
        times = linear if x.dtype == weight.dtype else linear_by_tiles
        output = times(x, weight, None if bias is None else bias.to(x))
        return set_ops_behind(output, ops_behind(x) | {LINEAR})


class UnrecordedLayer(Site):
    kind = "linear"
    replaces_layer = True

    def __init__(self, name: str, run: EngineRun, weight: LayerWeight) -> None:
        super().__init__(name, run, required=False)
        self._weight = weight

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        for name, layer in reference.layers.items():
            # A float embedding can stay, and a tied head needs its weight.
            if reference.is_quantized(name) or layer.kind != "embedding":
                yield cls(name, run, LayerWeight(layer, reference, device))

    def check_calls(self) -> Iterator[Finding]:
        return iter(())

    def attach(self, reference: ReferencePass) -> None:
        reference.layer_outputs[self.name] = lambda x: self._weight(x, reference.dtype)

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        return iter(())
