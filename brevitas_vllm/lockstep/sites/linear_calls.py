"""Compares what the ranks computed for one linear layer with the reference's layer.

The reference's layer gets the engine's input. Codes must then be equal, and outputs may differ only
by rounding.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import add

import torch
from torch import Tensor

from ...checkpoint.schema import Layer
from ...numerics.bounds import (
    Distance,
    OutputBound,
    compare_all_reduce,
    compare_relative,
    layer_bound,
    transform_bound,
)
from ...numerics.linear import Evaluation, Overrides
from ...numerics.slopes import compare_slope, decoding_bias, slope_sums
from ...vllm_utils.tracing import LinearCall
from ..findings import GAIN, WRONG, Stage
from ..recordings.rows import compare_exactly
from ..references.precise import precise_dtype
from ..references.reference import Evaluate

# The stage, the measure, the ranks and the distance.
Comparison = tuple[Stage, str, tuple[int, ...], Distance]
ByRank = Mapping[int, LinearCall]
_QUANTIZED_FIELDS = {"codes": "codes", "scale": "scales", "zero_point": "zero-points"}


def join_outputs(pieces: Iterable[tuple[Tensor, Tensor]], out_features: int) -> Tensor:
    """Put pairs of a rank's output and its `out_indices` together. What no rank has is NaN."""
    pieces = list(pieces)
    if torch.equal(pieces[-1][1].long(), torch.arange(out_features)):
        return pieces[-1][0]
    whole = pieces[0][0].new_full((len(pieces[0][0]), out_features), torch.nan)
    for output, out_indices in pieces:
        whole[:, out_indices] = output
    return whole


def ranks_sharing_an_input(calls: ByRank) -> list[ByRank]:
    """A row-parallel layer's input is split over all ranks. In any other, each rank has it all."""
    if next(iter(calls.values())).shard.ranks > 1:
        return [calls]
    return [{rank: call} for rank, call in calls.items()]


def join_inputs(calls: ByRank) -> list[Tensor]:
    """The whole input, followed by the whole of it after each transform."""
    pieces = zip(*((call.input, *call.transformed) for call in calls.values()), strict=True)
    return [torch.cat(columns, dim=1) for columns in pieces]


def _compare_input(
    layer: Layer, rank: int, call: LinearCall, expected: Evaluation
) -> Iterator[Comparison]:
    transforms = zip(layer.scheme.transforms, call.transformed, expected.transformed, strict=True)
    for spec, actual, whole in transforms:
        columns = call.shard.resized(whole.shape[1]).columns
        distance = compare_relative(actual, whole, transform_bound(spec, actual.dtype), columns)
        yield "transform", str(spec), (rank,), distance
    ours, theirs = call.quantized, expected.quantized
    if ours and theirs:
        theirs = theirs if theirs.shard == ours.shard else theirs.take(ours.shard)
        for field, plural in _QUANTIZED_FIELDS.items():
            pair = getattr(ours, field), getattr(theirs, field)
            yield "codes", f"{plural} that differ", (rank,), compare_exactly(*pair, len(call.input))
    elif ours or theirs:
        yield "codes", "quantizers that are missing", (rank,), WRONG


def summed_outputs(
    calls: ByRank, bias: Tensor | None, dtype: torch.dtype
) -> Iterator[tuple[tuple[int, ...], Tensor, Tensor]]:
    """For ranks that share an input: which made an output, that output, and its `out_indices`."""
    first = next(iter(calls.values()))
    sums: dict[tuple[int, ...], Tensor] = {(r,): call.output.to(dtype) for r, call in calls.items()}
    if not first.all_reduced:
        sums = {tuple(calls): reduce(add, sums.values())}
    for ranks, total in sums.items():
        if first.bias_deferred and bias is not None:
            total = total + bias.cpu()[first.out_indices]
        yield ranks, total, first.out_indices.long()


def compare_outputs(
    calls: ByRank,
    expected: Tensor,
    bias: Tensor | None,
    bound: OutputBound,
    in_features: int,
    allowance: float,
) -> Iterator[Comparison]:
    """`allowance` is the slope that a sound kernel may have."""
    dtype = next(iter(calls.values())).input.dtype
    for ranks, total, indices in summed_outputs(calls, bias, precise_dtype(dtype)):
        for measure, distance in bound.compare(total, expected, indices).items():
            yield "output", measure, ranks, distance
        gain = slope_sums(total, expected.cpu().index_select(1, indices))
        if slope := compare_slope(gain, dtype, in_features, allowance):
            yield "output", GAIN, ranks, slope


def _compare_output_quantizer(calls: ByRank, expected: Evaluation) -> Iterator[Comparison]:
    assert expected.quantized_output is not None
    partial_sums = [call.output for call in calls.values()]
    for rank, call in calls.items():
        if (actual := call.output_quantization) is None:
            yield "result", "quantizers that are missing", (rank,), WRONG
            continue
        # The quantizer would hide a wrong all-reduce from the next site, so it is checked here.
        if len(call.out_indices):
            yield "output", "all-reduce", (rank,), compare_all_reduce(actual.input, partial_sums)
        for measure, values, whole in (
            ("values that differ", actual.result, expected.result),
            ("codes that differ", actual.codes, expected.quantized_output.codes),
        ):
            distance = compare_exactly(values, whole[:, call.out_indices], len(values))
            yield "result", measure, (rank,), distance


def compare_calls(
    layer: Layer, calls: ByRank, evaluate: Evaluate, device: torch.device
) -> Iterator[Comparison]:
    quantizer_inputs = [
        (call.output_quantization.input, call.out_indices)
        for call in calls.values()
        if call.output_quantization
    ]
    unquantized = (
        join_outputs(quantizer_inputs, layer.out_features).to(device) if quantizer_inputs else None
    )
    evaluated: Sequence[Tensor] = ()
    for sharing in ranks_sharing_an_input(calls):
        first, inputs = next(iter(sharing.values())), join_inputs(sharing)
        # The ranks of a column-parallel layer usually have equal inputs, and share the work.
        if not evaluated or not all(map(torch.equal, evaluated, inputs)):
            x, *transformed = (tensor.to(device) for tensor in inputs)
            evaluated, expected = inputs, evaluate(x, Overrides(transformed, unquantized))
            bound = layer_bound(expected, layer.scheme, len(sharing), all_reduced=first.all_reduced)
        for rank, call in sharing.items():
            yield from _compare_input(layer, rank, call, expected)
        # A rank may hold nothing but the padding of a small vocabulary.
        if len(first.out_indices):
            allowance = decoding_bias(layer.scheme, expected.output.dtype)
            yield from compare_outputs(
                sharing, expected.output, expected.bias, bound, layer.in_features, allowance
            )
        if layer.scheme.output:
            yield from _compare_output_quantizer(sharing, expected)
