"""A LoRA adapter as a whole: it joins the reference's ops, and it must change something.

Where the engine shows a layer's output with its adapters, the layer's own site compares that, and
the reference goes on from it. Anywhere else, the adapter belongs to the op after its layer.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ...numerics.bounds import exactly, exceeds_rounding
from ..findings import Finding
from ..ops import LINEAR
from ..recordings.engine_run import EngineRun
from ..reference_pass import ReferencePass
from ..references.adapter import Adapter, LayerAdapter
from ..references.precise import outside_precise_mode, set_ops_behind
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import Site


class AdapterSite(Site):
    kind = "adapter"

    def __init__(self, adapter: Adapter, reference: Reference, run: EngineRun) -> None:
        super().__init__(f"the adapter {adapter.request.folder}", run, required=False)
        self._adapter, self._reference, self._changes_an_output = adapter, reference, False

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        return (cls(adapter, reference, run) for adapter in reference.adapters)

    def check_calls(self) -> Iterator[Finding]:
        return iter(())

    def attach(self, reference: ReferencePass) -> None:
        def adapt(
            path: str, layer: LayerAdapter, _: nn.Module, args: tuple[Tensor, ...], output: Tensor
        ) -> Tensor:
            if reference.batch.adapter != self._adapter.request:
                return output
            adapted, ref = layer(args[0], output), self._reference.modules.get(path)
            if reference.is_precise and not self._changes_an_output:
                known = ~adapted.sum(-1).isnan()
                self._changes_an_output = exceeds_rounding(
                    adapted[known], output[known], self._reference.model.dtype
                )
            adapted = set_ops_behind(adapted, frozenset([LINEAR]))
            return output if ref and ref.name in reference.adapted_by_engine else adapted

        for path, layer in self._adapter.layers.items():
            hook = outside_precise_mode(partial(adapt, path, layer))
            reference.model.model.get_submodule(path).register_forward_hook(hook)

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        """An engine that ignored such an adapter would pass every other comparison."""
        idle = exactly(torch.tensor([not self._changes_an_output]))
        measure = "adapters that change no layer's output by more than rounding does"
        yield self.finding_of_no_token("adapter", measure, 0, self.run.ranks, idle)
