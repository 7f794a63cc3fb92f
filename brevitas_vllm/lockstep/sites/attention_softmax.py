"""Attention with a quantized softmax: its output, given the engine's queries, keys and values.

The probabilities are too many to record. So the reference computes them, and the output must be
the sum that their codes give. Only a code that a sound rounding could flip is allowed to differ.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...numerics.attention import latest_keys
from ...numerics.bounds import closest
from ...numerics.softmax_bound import softmax_bound
from ..findings import Finding
from ..recordings.engine_run import EngineRun
from ..reference_pass import ReferencePass
from ..references.attention import AttentionRef
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from .attention_operands import OperandSite
from .base import Site

_QUERIES_PER_TILE = 128


@dataclass(frozen=True)
class SoftmaxCall:
    output: Tensor  # [tokens, this rank's heads, head size]
    kernels: tuple[str, ...] = ()


def query_tiles(site: Site) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The rows to check, a few of one sequence at a time, with their positions and keys' rows."""
    for sequence in site.run.sequences:
        rows = torch.tensor(sequence.rows)
        own = site.run.is_kept[rows[sequence.first_own :]].nonzero()[:, 0] + sequence.first_own
        for positions in own.split(_QUERIES_PER_TILE) if len(own) else ():
            yield rows[positions], positions, rows[: positions[-1] + 1]


class SoftmaxSite(Site):
    kind = "quantized softmax"

    def __init__(self, ref: AttentionRef, run: EngineRun, device: torch.device) -> None:
        super().__init__(ref.layer.operands["softmax"].name, run, required=True)
        self._ref, self._device = ref, device
        # For each row, how many keys the reference's mask shows it.
        self._visible = torch.zeros_like(run.step_of)

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        refs = reference.attention.values()
        return (cls(ref, run, device) for ref in refs if "softmax" in ref.layer.operands)

    def attach(self, reference: ReferencePass) -> None:
        def engine_output(counts: Tensor) -> Tensor:
            rows, own = reference.batch.rows, reference.batch.own
            self._visible[rows[own]] = counts[own, 0]
            parts = [self.gather(rows, rank, lambda call: call.output) for rank in self.first_calls]
            return torch.cat(parts, 1)

        reference.layer_outputs[self.name] = engine_output

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        softmax, every_row = self._ref.quantize_softmax(self._device), torch.cat([*self.run.rows])
        sites = [
            OperandSite(self._ref, x, self.run, self._device) for x in ("query", "key", "value")
        ]
        for rank in self.first_calls:
            query, key, value = (site.heads(every_row, rank).transpose(0, 1) for site in sites)
            pieces = []
            for queries, positions, keys in query_tiles(self):
                visible = latest_keys(positions, self._visible[queries, None], len(keys))
                operands = query[:, queries], key[:, keys], value[:, keys]
                bound = softmax_bound(*operands, visible, softmax)
                pieces.append((queries, *(each.transpose(0, 1).flatten(1) for each in bound)))
            rows, expected, allowed = map(torch.cat, zip(*pieces, strict=True))
            actual = self.gather(rows, rank, lambda call: call.output).flatten(1)
            distance = closest((actual - expected).abs(), allowed)
            yield self.finding("output", "worst case", rows, [rank], distance)
