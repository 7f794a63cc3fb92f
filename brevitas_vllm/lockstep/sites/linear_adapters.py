"""Compares a linear layer's output after vLLM's LoRA layer with what peft makes of it.

peft gets the engine's input and the engine's output without adapters, so only they are compared.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...numerics.bounds import OutputBound, adapter_bound
from ..references.adapter import LayerAdapter
from .linear_calls import ByRank, Comparison, join_inputs, ranks_sharing_an_input


def _without_adapters(calls: ByRank) -> Tensor:
    first = next(iter(calls.values()))
    if first.output_quantization:
        return first.output_quantization.result.double()
    return torch.stack([call.output.double() for call in calls.values()]).sum(0)


def compare_adapters(
    calls: ByRank, out_features: int, adapters: Sequence[tuple[LayerAdapter, Tensor]]
) -> Iterator[Comparison]:
    """Each adapter comes with a mask of its rows. Any other row must be just as it was."""
    for sharing in ranks_sharing_an_input(calls):
        outputs = [call.adapted for call in sharing.values() if call.adapted is not None]
        if not outputs:
            continue
        x, columns = join_inputs(sharing)[0], next(iter(sharing.values())).out_indices
        expected = _without_adapters(sharing).clone()
        bound = OutputBound(torch.zeros_like(expected), torch.zeros_like(expected))
        for adapter, rows in (pair for pair in adapters if pair[1].any()):
            whole = expected.new_zeros(int(rows.sum()), out_features)
            whole[:, columns] = expected[rows]
            expected[rows] = adapter(x[rows].double(), whole)[:, columns]
            lora_a, lora_b, scaling = adapter.factors
            partial_sums = [output[rows] for output in outputs]
            own = adapter_bound(x[rows], lora_a, lora_b[columns], scaling, partial_sums)
            bound.worst_case[rows], bound.typical[rows] = own.worst_case, own.typical
        actual = torch.stack([output.double() for output in outputs]).sum(0)
        for measure, distance in bound.compare(actual, expected).items():
            yield "adapter", measure, tuple(sharing), distance
