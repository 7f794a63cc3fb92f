"""A linear layer of the checkpoint, quantized or float. The head and each expert's three count."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...checkpoint.schema import Layer
from ...models.names import block_of, expert_of, in_tower
from ...numerics.bounds import compare_relative
from ...numerics.linear import Evaluation
from ...refusals import REFUSALS
from ...vllm_utils.tracing import LinearCall
from ..engine_run import EngineRun, by_token
from ..findings import Finding
from ..reference import Reference
from ..replay import Expected, Replay
from .base import Site
from .linear_calls import compare_calls, join_outputs
from .router import tokens_routed_to


class LinearSite(Site):
    kind = "linear"
    call_type = LinearCall
    replaces_layer = True

    def __init__(
        self, layer: Layer, reference: Reference, run: EngineRun, device: torch.device
    ) -> None:
        super().__init__(layer.name, run, required=reference.quantized)
        self._layer, self._reference, self._device = layer, reference, device
        self._absorbed = any(call.absorbed for _, _, call in self.each_call())

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        for layer in reference.layers.values():
            if layer.kind != "embedding":
                yield cls(layer, reference, run, device)

    def token_indices(self, step: int) -> Tensor:
        if self._layer.kind == "head":
            return self.run.sampled_indices(step)
        if in_tower(self.name):
            # The rows are the patches of the run's one image, which are numbered on their own.
            return torch.arange(max(len(call.input) for call in self.calls[step].values()))
        if (expert := expert_of(self.name)) is not None:
            return tokens_routed_to(self.run, block_of(self.name), expert, step)
        return self.run.token_indices(step)

    def check_calls(self) -> Iterator[Finding]:
        # A vision tower runs once for an image, and an absorbed layer only in prefill.
        if not (in_tower(self.name) or self._absorbed):
            yield from super().check_calls()
        elif not self.calls:
            yield self.wrong_call("calls missing")

    @cached_property
    def _weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        """The fake-quantized values, which a Brevitas layer shows only when it runs."""
        dtype = self._reference.model.dtype
        ones = torch.ones(1, self._layer.in_features, dtype=dtype, device=self._device)
        evaluation: Evaluation = self._reference.evaluator(self.name, self._device)(ones, None)
        return evaluation.weight.cpu(), None if evaluation.bias is None else evaluation.bias.cpu()

    def _engine_output(self, calls: Sequence[LinearCall], dtype: torch.dtype) -> Tensor:
        """The layer's whole output, with the ranks' parts added up or joined in `dtype`."""
        first = calls[0]
        if first.shard.ranks > 1 and not (first.all_reduced or first.output_quantization):
            total = sum((call.output.to(dtype) for call in calls[1:]), first.output.to(dtype))
            pieces = [(total, first.out_indices)]
        else:
            pieces = [
                (q.result if (q := call.output_quantization) else call.output, call.out_indices)
                for call in calls
            ]
        output = join_outputs(pieces, self._layer.out_features).to(dtype)
        bias = self._weight_and_bias[1] if first.bias_deferred else None
        return output if bias is None else output + bias.to(dtype)

    def _own_output(self, x: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias
        return linear(x, weight.to(x), None if bias is None else bias.to(x))

    def attach(self, replay: Replay) -> None:
        if self._absorbed:
            # The engine has no output for decoded tokens, so the layer belongs to the segment too.
            replay.layer_outputs[self.name] = self._own_output
            return
        if not self.calls:  # No token chose this expert, so the reference will not call it either.
            return
        indices = {step: self.token_indices(step) for step in self.calls}
        outputs = by_token(
            (
                (indices[step], self._engine_output(list(by_rank.values()), replay.dtype))
                for step, by_rank in self.calls.items()
            ),
            self.run.num_tokens,
        )
        recorded = torch.cat(list(indices.values())).unique()

        def use_engine_output(x: Tensor) -> Tensor:
            tokens = recorded if in_tower(self.name) else replay.token_indices
            if expert_of(self.name) is not None:
                tokens = tokens[torch.isin(tokens, recorded)]
            if len(x) == len(tokens):
                replay.keep(self.name, tokens, x)
                return outputs[tokens]
            if self.required:
                raise REFUSALS["not-by-token"].error(self.name, rows=len(x), tokens=len(tokens))
            return self._own_output(x)

        replay.layer_outputs[self.name] = use_engine_output

    def _compare_inputs(self, expected: Expected) -> Iterator[Finding]:
        """This checks the segment that ends at the layer."""
        precise, bound = expected.precise[self.name], expected.bound(self.name)
        for step, rank, call in self.each_call():
            rows = precise[self.token_indices(step)]
            distance = compare_relative(call.input, rows, bound, call.shard.columns)
            yield self.finding("input", "relative", step, [rank], distance)

    def compare(self, expected: Expected) -> Iterator[Finding]:
        if not self.calls:
            return
        if self.name in expected.precise:
            yield from self._compare_inputs(expected)
        elif self.required and not self._absorbed:
            yield self.wrong_call("calls too many, since the reference never calls it")
        evaluate = self._reference.evaluator(self.name, self._device)
        for step, calls in self.calls.items():
            comparisons = compare_calls(self._layer, calls, evaluate, self._device)
            for stage, measure, ranks, distance in comparisons:
                yield self.finding(stage, measure, step, ranks, distance)
