"""Replays each recorded call of a layer, whole, through the reference's layer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..checkpoint.schema import Layer
from ..numerics.bounds import (
    Distance,
    compare_all_reduce,
    compare_relative,
    layer_bound,
    transform_bound,
)
from ..numerics.linear import Evaluation, Overrides
from ..numerics.tensors import count_differences, differing
from .findings import Finding, Stage
from .recording import Call
from .reference import Evaluate

_Judged = Iterator[tuple[Stage, str, tuple[int, ...], Distance]]


def by_rows(pieces: Iterable[tuple[Tensor, Tensor]], width: int) -> Tensor:
    """Put the ranks' outputs together, given each one's values and their rows in the layer."""
    whole = None
    for values, rows in pieces:
        whole = values.new_full((len(values), width), torch.nan) if whole is None else whole
        whole[:, rows] = values
    assert whole is not None
    return whole


def _replicas(calls: Mapping[int, Call]) -> list[dict[int, Call]]:
    """Sets of ranks whose calls add up to whole sums: all in a row-parallel layer, else each."""
    if next(iter(calls.values())).shard.ranks > 1:
        return [dict(calls)]
    return [{rank: call} for rank, call in calls.items()]


def _joined(calls: Iterable[Call]) -> list[Tensor]:
    """The whole input, and the whole of it after each transform."""
    pieces = zip(*((call.x, *call.transformed) for call in calls), strict=True)
    return [torch.cat(columns, dim=1) for columns in pieces]


def _judge_input(layer: Layer, rank: int, call: Call, expected: Evaluation) -> _Judged:
    for spec, ours, theirs in zip(
        layer.scheme.transforms, call.transformed, expected.transformed, strict=True
    ):
        columns = call.shard.resized(theirs.shape[1]).columns
        distance = compare_relative(ours, theirs, transform_bound(spec, ours.dtype), columns)
        yield "transform", str(spec), (rank,), distance
    for measure, count in count_differences(call.quantized, expected.quantized).items():
        yield "codes", measure, (rank,), Distance(count, 0)


def _judge_result(rank: int, call: Call, expected: Evaluation) -> _Judged:
    """What must be exact: a row of an embedding, or what an output quantizer made of a sum."""
    pairs = {"values that differ": (call.result, expected.result)}
    if expected.quantized_output:
        pairs["codes that differ"] = call.output_codes, expected.quantized_output.codes
    for measure, (ours, theirs) in pairs.items():
        yield "result", measure, (rank,), Distance(differing(ours, theirs[:, call.rows]), 0)


def _judge(
    layer: Layer, calls: Mapping[int, Call], evaluate: Evaluate, device: torch.device
) -> _Judged:
    sums = [(call.reduced, call.rows) for call in calls.values() if call.reduced is not None]
    reduced = by_rows(sums, layer.out_features).to(device) if sums else None
    seen: Sequence[Tensor] = ()
    for replica in _replicas(calls):
        inputs = _joined(replica.values())
        if not seen or not all(map(torch.equal, seen, inputs)):
            x, *stages = (tensor.to(device) for tensor in inputs)
            seen, expected, bound = inputs, evaluate(x, Overrides(stages, reduced)), None
        for rank, call in replica.items():
            yield from _judge_input(layer, rank, call, expected)
            if layer.kind == "embedding" or layer.scheme.output:
                yield from _judge_result(rank, call, expected)
        first = next(iter(replica.values()))
        if layer.kind == "embedding" or not len(first.rows):
            continue
        bound = bound or layer_bound(expected, layer.scheme, len(replica))
        total = torch.stack([call.output.double() for call in replica.values()]).sum(0)
        if first.bias_deferred and expected.bias is not None:
            total += expected.bias.cpu()[first.rows]
        for measure, distance in bound.compare(total, expected.output, first.rows).items():
            yield "output", measure, tuple(replica), distance
        # Behind an output quantizer, the next layer's input could no longer show the collective.
        for rank, call in replica.items():
            if call.reduced is not None:
                partials = [call.output for call in replica.values()]
                yield "output", "all-reduce", (rank,), compare_all_reduce(call.reduced, partials)


def judge_calls(
    layer: Layer, step: int, calls: Mapping[int, Call], evaluate: Evaluate, device: torch.device
) -> Iterator[Finding]:
    """Compare one layer in one step, given each rank's call."""
    for stage, measure, ranks, distance in _judge(layer, calls, evaluate, device):
        yield Finding(layer.name, stage, measure, step, ranks, distance)
