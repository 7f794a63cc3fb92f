"""Compares what the ranks computed for one linear layer of another method with its library."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...methods.activations import quantizer_of, rules_for
from ...methods.departures import followed, open_to
from ...methods.layer import MethodLayer
from ...numerics.method_bounds import mean_square_error, method_bound, scale_bias
from ..findings import Finding
from ..references.reference import Reference
from .linear_calls import (
    ByRank,
    Comparison,
    compare_outputs,
    join_inputs,
    ranks_sharing_an_input,
    summed_outputs,
)
from .method_variants import Variant, compare_closest


def tensor_wide_scales(layer: MethodLayer) -> int:
    has_static_input = layer.inputs and not layer.inputs.dynamic
    return (layer.weight_scale is not None) + bool(has_static_input)


def compare_method_calls(
    reference: Reference,
    name: str,
    calls: ByRank,
    steps: Tensor,
    bias: Tensor | None,
    device: torch.device,
    as_finding: Callable[[Comparison], Finding],
) -> list[Finding]:
    """`steps` has the step of each of the calls' rows."""
    stored, neighbours = reference.method_layers[name], reference.neighbours[name]
    groups = ranks_sharing_an_input(calls)
    # A rank may hold nothing but the padding of a small vocabulary.
    groups = [each for each in groups if len(next(iter(each.values())).out_indices)]
    dtype = next(iter(calls.values())).input.dtype
    added = None if bias is None else bias.to(device, dtype).float()

    @cache
    def operands(departures: frozenset[str]) -> tuple[MethodLayer, Tensor]:
        layer = followed(stored, neighbours, departures)
        return layer, layer.dequantize(device)

    @cache
    def evaluate(variant: Variant, group: int) -> tuple[Tensor, Tensor, Tensor]:
        layer, weight = operands(variant.departures)
        x = join_inputs(groups[group])[0].to(device, torch.float32)
        values, flips = quantizer_of(layer, steps, variant.rule, len(groups[group]))(x)
        return values, flips, linear(values, weight, added).cpu()

    def error_of(variant: Variant) -> float:
        return sum(
            mean_square_error(total, evaluate(variant, at)[2][:, indices])
            for at, own in enumerate(groups)
            for _, total, indices in summed_outputs(own, bias, torch.float32)
        ) / len(calls if next(iter(calls.values())).all_reduced else groups)

    def comparisons(variant: Variant) -> Iterator[Comparison]:
        layer, weight = operands(variant.departures)
        for at, own in enumerate(groups):
            values, flips, output = evaluate(variant, at)
            reduced = next(iter(own.values())).all_reduced
            bound = method_bound(
                values.to(dtype), flips, weight.to(dtype), bias, len(own), all_reduced=reduced
            )
            allowance = scale_bias(tensor_wide_scales(layer), dtype)
            yield from compare_outputs(own, output, bias, bound, layer.shape[1], allowance)

    departures = open_to(stored, neighbours)
    rules = rules_for(stored.inputs or followed(stored, neighbours, departures).inputs)
    return compare_closest(
        error_of,
        lambda variant: list(map(as_finding, comparisons(variant))),
        departures,
        rules,
        reference.accepted,
        dtype,
    )
