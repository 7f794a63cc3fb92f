"""A block's experts under another method. Their kernel shows only its input and its weighted sum.

The engine quantizes what the gate and up projections gave it, which it has rounded in its own way.
So the bound follows those roundings, and allows for each code that they could flip.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...methods.activations import InputQuantizer, rules_for
from ...methods.departures import Neighbours, followed, neighbours_of, open_to
from ...methods.layer import MethodLayer
from ...numerics.bounds import (
    closest,
    relative_error,
    unit_roundoff,
)
from ...numerics.method_bounds import (
    compare_all_rows,
    experts_spread,
    flip_bias,
    mean_square_error,
    scale_bias,
)
from ...numerics.slopes import compare_slope, slope_sums
from ..findings import GAIN, RELATIVE, Finding
from ..recordings.engine_run import EngineRun
from ..reference_pass import ReferencePass
from ..references.reference import Reference
from ..references.runner import ReferenceRunner, routing_blocks
from .base import Site
from .experts import ExpertsSite
from .method_calls import tensor_wide_scales
from .method_variants import Variant, compare_closest
from .router import router_site

# Steps are compared together up to this many values, since decoding the weights is the main cost.
_VALUES_PER_COMPARISON = 1 << 22
_ALL_ROWS = "rms share of the rows' bounds"


@dataclass(frozen=True)
class _Routed:
    """`x` has a row for each token, and the others one for each choice of an expert by a token."""

    x: Tensor
    token: Tensor
    expert: Tensor
    weight: Tensor
    step: Tensor
    neighbours: Mapping[str, Neighbours]


class MethodExpertsSite(ExpertsSite):
    def __init__(
        self, block: int, reference: Reference, experts: Any, run: EngineRun, device: torch.device
    ) -> None:
        super().__init__(block, run)
        self._reference, self._experts, self._device = reference, experts, device
        # As part of the next op, they would have no bound that allows for their codes.
        self.required = any(layer.inputs for layer in self._layers(0).values())
        self.depends_on_batch = self._layers(0)["down_proj"].depends_on_batch
        self._dtype: torch.dtype = reference.model.dtype

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        for block, module in routing_blocks(reference.model).items():
            if block in reference.method_blocks:
                yield cls(block, reference, module.experts, run, device)

    def attach(self, reference: ReferencePass) -> None:
        def engine_output(x: Tensor, *_: Tensor) -> Tensor:
            return self._sum_over_ranks(reference.batch.rows).to(x.dtype)

        reference.model.expert_blocks[self._block].experts.forward = engine_output

    def check_calls(self) -> Iterator[Finding]:
        yield from super().check_calls()
        if self.run.calls(router_site(self._block)).keys() != self.run.calls(self.name).keys():
            yield self.wrong_call("calls without their routing")

    def _layers(self, expert: int) -> dict[str, MethodLayer]:
        modules = self._experts[expert].named_children()
        stored = self._reference.method_layers
        return {role: stored[x.name] for role, x in modules if role.endswith("_proj")}

    def _neighbourhoods(self) -> Iterator[Mapping[str, Neighbours]]:
        """Under expert parallelism, most back ends share scales only among a rank's own experts."""
        if len(parts := {call.experts for call in self.first_calls.values()}) > 1:
            own = (neighbours_of(x for at in p for x in self._layers(at).values()) for p in parts)
            yield ChainMap(*own, dict(self._reference.neighbours))
        yield self._reference.neighbours

    def _ranks_of(self, expert: int) -> int:
        return sum(expert in call.experts for call in self.first_calls.values()) or 1

    def _project(
        self, role: str, x: Tensor, spread: Tensor | None, routed: _Routed, variant: Variant
    ) -> tuple[Tensor, Tensor]:
        """Each row through its expert's layer: the output, and how far the engine's may be."""
        experts, index = routed.expert.unique(return_inverse=True)
        stored = [self._layers(expert)[role] for expert in experts.tolist()]
        layers = [followed(x, routed.neighbours[x.name], variant.departures) for x in stored]
        batch, ranks = routed.step, 1
        if role == "down_proj":
            holders = {at: rank for rank, call in self.first_calls.items() for at in call.experts}
            holder = torch.tensor([holders.get(expert, 0) for expert in experts.tolist()])[index]
            batch = batch * (max(self.first_calls) + 1) + holder
            ranks = self._ranks_of(int(experts[0]))
        values, flips = InputQuantizer(layers, index, batch, variant.rule, ranks)(x, spread)
        output = x.new_empty(2, len(x), layers[0].shape[0])
        for at, (expert, layer) in enumerate(zip(experts.tolist(), layers, strict=True)):
            own, weight = index == at, layer.dequantize(self._device)
            bias = self._experts[expert].get_submodule(role).bias
            result = linear(values[own], weight, None if bias is None else bias.to(weight))
            output[0, own] = result
            output[1, own] = experts_spread(values[own], flips[own], weight, result, self._dtype)
        return output[0], output[1]

    def _terms(self, routed: _Routed, variant: Variant) -> tuple[Tensor, Tensor]:
        """Each choice's weighted term of the sum, and how far the engine's may be from it."""
        first, weight = self._experts[0], routed.weight[:, None].to(self._device)
        x = routed.x[routed.token].to(self._device)
        if self._experts.weights_inputs:
            x, weight = (x * weight).to(self._dtype), torch.ones_like(weight)
        roles = [role for role in self._layers(0) if role != "down_proj"]
        inner, spreads = zip(
            *(self._project(role, x.float(), None, routed, variant) for role in roles), strict=True
        )
        hidden = first.activate(*inner)
        # The activation and the product may each be rounded.
        spread = 2 * unit_roundoff(self._dtype) * hidden.abs()
        for at, own in enumerate(spreads):
            moved = (
                first.activate(*(x + sign * own * (each == at) for each, x in enumerate(inner)))
                for sign in (-1, 1)
            )
            spread += torch.maximum(*((each - hidden).abs() for each in moved))
        output, spread = self._project("down_proj", hidden, spread, routed, variant)
        return (output * weight).cpu(), (spread * weight).cpu()

    def _routed(
        self, steps: Sequence[int], neighbours: Mapping[str, Neighbours]
    ) -> tuple[Tensor, _Routed]:
        router, rank = self.run.calls(router_site(self._block)), min(self.first_calls)
        rows = {step: self.recorded_rows(step)[self.checked(step)] for step in steps}
        index = {step: torch.searchsorted(self.rows(step), own) for step, own in rows.items()}
        x, ids, weights = (
            torch.cat([attrgetter(field)(router[step][rank])[at] for step, at in index.items()])
            for field in ("input", "topk_ids", "topk_weights")
        )
        joined, token = (
            torch.cat([*rows.values()]),
            torch.arange(len(x)).repeat_interleave(ids.shape[1]),
        )
        step = self.run.step_of[joined][token]
        return joined, _Routed(
            x, token, ids.flatten().long(), weights.flatten().float(), step, neighbours
        )

    def _compare_steps(self, steps: Sequence[int]) -> list[Finding]:
        def error(findings: Sequence[Finding]) -> float:
            return next((x.distance.share for x in findings if x.measure == _ALL_ROWS), 0.0)

        return min((self._compare_with(steps, x) for x in self._neighbourhoods()), key=error)

    def _compare_with(
        self, steps: Sequence[int], neighbours: Mapping[str, Neighbours]
    ) -> list[Finding]:
        rows, routed = self._routed(steps, neighbours)
        actual, ranks = self._sum_over_ranks(rows).float(), tuple(self.first_calls)
        terms_of = cache(partial(self._terms, routed))
        used = [x for at in routed.expert.unique().tolist() for x in self._layers(at).values()]

        def summed(terms: Tensor) -> Tensor:
            return torch.zeros_like(actual).index_add_(0, routed.token, terms)

        def compare(variant: Variant) -> list[Finding]:
            terms, spread = terms_of(variant)
            expected = summed(terms)
            size = expected.norm(dim=1).clamp_min(torch.finfo(torch.float32).tiny)
            bound = summed(spread.square()).sum(1).sqrt() / size
            errors = relative_error(actual, expected)
            findings = [
                self.finding("output", RELATIVE, rows, ranks, closest(errors, bound.double())),
                self.finding_of_no_token(
                    "output", _ALL_ROWS, steps[0], ranks, compare_all_rows(errors, bound)
                ),
            ]
            allowance = flip_bias(float(bound.median()))
            allowance += scale_bias(
                sum(map(tensor_wide_scales, self._layers(0).values())), self._dtype
            )
            directions: dict[str, tuple[Tensor, Tensor | None]] = {
                GAIN: (torch.arange(len(rows)), None)
            }
            for expert in routed.expert.unique().tolist():
                own = routed.expert == expert
                directions[f"slope along expert {expert}"] = routed.token[own], terms[own]
            for measure, (tokens, along) in directions.items():
                sums = slope_sums(actual[tokens], expected[tokens], along)
                if slope := compare_slope(sums, self._dtype, actual.shape[1], allowance):
                    findings.append(self.finding("output", measure, rows[tokens], ranks, slope))
            return findings

        return compare_closest(
            lambda variant: mean_square_error(actual, summed(terms_of(variant)[0])),
            compare,
            {name: None for layer in used for name in open_to(layer, neighbours[layer.name])},
            rules_for(used[0].inputs, in_split_experts=self._ranks_of(0) > 1),
            self._reference.accepted,
            self._dtype,
        )

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        width, steps, count = sum(self._layers(0)["down_proj"].shape), list[int](), 0
        for step in self.calls:
            if count * width > _VALUES_PER_COMPARISON:
                yield from self._compare_steps(steps)
                steps, count = [], 0
            steps.append(step)
            count += len(self.checked(step))
        yield from self._compare_steps(steps)
