"""An embedding. It only looks rows up, so both its ids and its output must be exact."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..findings import Finding
from ..ops import Expected
from ..recordings.engine_run import EngineRun
from ..recordings.rows import compare_exactly, join_rows
from ..reference_pass import ReferencePass
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import Site


@dataclass(frozen=True)
class EmbeddingCall:
    ids: Tensor  # [tokens, 1]
    output: Tensor  # after the all-reduce that joins the ranks' parts of the vocabulary


class EmbeddingSite(Site):
    kind = "embedding"

    def __init__(
        self, name: str, reference: Reference, run: EngineRun, device: torch.device
    ) -> None:
        super().__init__(name, run, required=reference.is_quantized(name))
        self._reference, self._device = reference, device
        # A float embedding can stay, since its rows are the engine's. A tied head needs them too.
        self.replaces_layer = self.required
        self._ids: list[tuple[Tensor, Tensor]] = []  # rows, and what the reference looked up

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        for name, layer in reference.layers.items():
            if layer.kind == "embedding":
                yield cls(name, reference, run, device)

    def attach(self, reference: ReferencePass) -> None:
        def engine_output(*_: object) -> Tensor:
            rows, rank = reference.batch.rows, min(self.first_calls)
            return self.gather(rows, rank, lambda call: call.output).to(reference.dtype)

        def use_engine_output(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            reference.offer(self.name, args[0].reshape(-1, 1))
            return engine_output().view_as(output)

        reference.layer_outputs[self.name] = engine_output
        (path,) = (path for path, ref in self._reference.modules.items() if ref.name == self.name)
        reference.model.model.get_submodule(path).register_forward_hook(use_engine_output)

    def measure(self, part: str, expected: Expected, rounded: Tensor) -> None:
        self._ids.append((expected.rows, expected.values))

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        if not self._ids:
            yield self.wrong_call("calls too many, since the reference never calls it")
            return
        rows, ids = map(torch.cat, zip(*self._ids, strict=True))
        evaluate = self._reference.evaluator(self.name, self._device)
        for rank in self.first_calls:
            call = join_rows([by_rank[rank] for by_rank in self.calls.values()])
            wrong = compare_exactly(call.ids[rows], ids, len(rows))
            yield self.finding("input", "ids that differ", rows, [rank], wrong)
            expected = evaluate(call.ids[rows].to(self._device), None).result
            wrong = compare_exactly(call.output[rows], expected, len(rows))
            yield self.finding("result", "values that differ", rows, [rank], wrong)
