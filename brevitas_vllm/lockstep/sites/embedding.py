"""An embedding. It only looks rows up, so both its ids and its output must be exact."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...numerics.bounds import Distance
from ...numerics.tensors import differing
from ..engine_run import EngineRun, by_token
from ..findings import Finding
from ..reference import Reference
from ..replay import Expected, Replay
from .base import Site


@dataclass(frozen=True)
class EmbeddingCall:
    ids: Tensor  # [tokens, 1]
    output: Tensor  # after the all-reduce that joins the ranks' parts of the vocabulary


class EmbeddingSite(Site):
    kind = "embedding"
    call_type = EmbeddingCall

    def __init__(
        self, name: str, reference: Reference, run: EngineRun, device: torch.device
    ) -> None:
        super().__init__(name, run, required=reference.quantized)
        self._reference, self._device = reference, device
        # A float embedding can stay, since its rows are the engine's. A tied head needs them too.
        self.replaces_layer = reference.quantized

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        for name, layer in reference.layers.items():
            if layer.kind == "embedding":
                yield cls(name, reference, run, device)

    def attach(self, replay: Replay) -> None:
        firsts = ((step, next(iter(ranks.values()))) for step, ranks in self.calls.items())
        outputs = by_token((self.token_indices(step), call.output) for step, call in firsts)

        def engine_output(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            replay.keep(self.name, replay.token_indices, args[0].reshape(-1, 1))
            return outputs[replay.token_indices].to(replay.dtype).view_as(output)

        replay.layer_outputs[self.name] = lambda ids: outputs[replay.token_indices]
        (path,) = (path for path, ref in self._reference.modules.items() if ref.name == self.name)
        replay.model.model.get_submodule(path).register_forward_hook(engine_output)

    def compare(self, expected: Expected) -> Iterator[Finding]:
        if self.name not in expected.precise:
            yield self.wrong_call("calls too many, since the reference never calls it")
            return
        evaluate = self._reference.evaluator(self.name, self._device)
        for step, rank, call in self.each_call():
            wrong_ids = differing(call.ids, expected.precise[self.name][self.token_indices(step)])
            yield self.finding("input", "ids that differ", step, [rank], Distance(wrong_ids, 0))
            wrong = differing(call.output, evaluate(call.ids.to(self._device), None).result)
            yield self.finding("result", "values that differ", step, [rank], Distance(wrong, 0))
