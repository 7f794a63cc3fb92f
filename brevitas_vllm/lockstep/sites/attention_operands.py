"""The queries, keys or values of quantized attention: what goes into the quantizer, and its codes.

The reference goes on from the engine's quantized values, and attends with the model's own mask.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...checkpoint.schema import Operand
from ...numerics.attention import quantized_heads
from ..findings import Finding
from ..ops import Actual
from ..recordings.engine_run import EngineRun
from ..recordings.rows import compare_exactly, join_rows, take_rows
from ..reference_pass import ReferencePass
from ..references.attention import AttentionRef
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .base import Site

_CODES = {"codes": "codes", "scale": "scales", "zero_point": "zero-points"}


class OperandSite(Site):
    kind = "attention operand"

    def __init__(
        self, ref: AttentionRef, operand: Operand, run: EngineRun, device: torch.device
    ) -> None:
        super().__init__(ref.layer.operands[operand].name, run, required=True)
        self._ref, self._operand, self._device = ref, operand, device

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        for ref in reference.attention.values():
            yield from (cls(ref, each, run, device) for each in ("query", "key", "value"))

    def heads(self, rows: Tensor, rank: int, field: str = "output") -> Tensor:
        """A rank's `input` or `output` as [rows, its query heads, head size]."""
        x = self.gather(rows, rank, lambda call: getattr(call, field))
        x = x.view(len(rows), -1, self._ref.layer.head_size)
        return x.repeat_interleave(self.first_calls[rank].query_heads // x.shape[1], dim=1)

    def attach(self, reference: ReferencePass) -> None:
        def engine_output(x: Tensor) -> Tensor:
            reference.offer(self.name, x)
            self._width = x.shape[1]
            parts = [self.heads(reference.batch.rows, rank) for rank in self.first_calls]
            # A model that does not split its heads has all of them on each rank.
            return torch.cat(parts, 1).flatten(1)[:, : self._width].to(reference.dtype)

        reference.layer_outputs[self.name] = engine_output

    def actual(self, rows: Tensor, part: str) -> Iterator[Actual]:
        for index, rank in enumerate(self.first_calls):
            own = self.heads(rows, rank, "input").flatten(1)
            start = index * own.shape[1] % self._width
            yield (rank,), own, slice(start, start + own.shape[1])

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        yield from self.compare_op("input")
        layer, quantize = self._ref.layer, self._ref.quantizer(self._device)
        samples = {step: self.checked(step) for step in self.calls}
        rows = torch.cat([self.rows(step)[at] for step, at in samples.items()])
        for rank in self.first_calls:
            call = join_rows([take_rows(self.calls[s][rank], at) for s, at in samples.items()])
            x = call.input.view(len(rows), -1, layer.head_size).to(self._device)
            has_quantizer = layer.operands[self._operand].scheme.input
            expected = quantized_heads(quantize(self._operand, x) if has_quantizer else x, len(x))
            for field, plural in _CODES.items() if has_quantizer else ():
                pair = getattr(call.quantized, field), getattr(expected, field)
                distance = compare_exactly(*pair, len(rows))
                yield self.finding("codes", f"{plural} that differ", rows, [rank], distance)
            distance = compare_exactly(call.output, expected.output, len(rows))
            yield self.finding("result", "values that differ", rows, [rank], distance)
