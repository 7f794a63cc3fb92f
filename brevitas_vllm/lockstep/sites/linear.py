"""A linear layer of the checkpoint, quantized or float. The head and each expert's three count."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.schema import Layer
from ...models.names import block_of, expert_of, in_tower
from ...numerics.bounds import Distance
from ...numerics.row_sums import ROWS_PER_SUM, RowSums, compare_row_sums
from ...refusals import REFUSALS
from ...utils.nested import map_tensors
from ..failure_file import FailedOp
from ..findings import SUMS, Finding, Stage
from ..ops import Actual, Expected
from ..recordings.engine_run import EngineRun
from ..recordings.rows import join_rows, take_rows
from ..recordings.sampling import ROWS_PER_STEP
from ..reference_pass import ReferencePass
from ..references.adapter import LayerAdapter
from ..references.precise import ops_behind
from ..references.reference import Evaluate, Reference
from ..references.runner import ReferenceRunner
from .base import ExpectedAt, Site
from .linear_adapters import compare_adapters
from .linear_calls import Comparison, compare_calls, join_outputs
from .linear_failure import failed_layer
from .method_calls import compare_method_calls
from .router import rows_routed_to
from .unrecorded import LayerWeight

# Steps are compared together up to this many outputs, since preparing a weight is the main cost.
_OUTPUTS_PER_COMPARISON = 1 << 22


class LinearSite(Site):
    kind = "linear"
    replaces_layer = True

    def __init__(
        self, layer: Layer, reference: Reference, run: EngineRun, device: torch.device
    ) -> None:
        self._method = method = reference.method_layers.get(layer.name)
        # As part of the next op, a layer would lack its input's quantizer.
        required = reference.is_quantized(layer.name) or bool(method and method.inputs)
        super().__init__(layer.name, run, required=required)
        self.depends_on_batch = bool(method and method.depends_on_batch)
        self._layer, self._reference, self._device = layer, reference, device
        self._weight = LayerWeight(layer, reference, device)

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        for name, layer in reference.layers.items():
            calls = (call for by_rank in run.calls(name).values() for call in by_rank.values())
            if in_tower(name):
                yield TowerLayerSite(layer, reference, run, device)
            elif layer.kind != "embedding":
                kind = AbsorbedLayerSite if any(call.absorbed for call in calls) else LinearSite
                yield kind(layer, reference, run, device)

    @cached_property
    def _rows_by_step(self) -> Sequence[Tensor]:
        if (expert := expert_of(self.name)) is not None:
            return rows_routed_to(self.run, block_of(self.name), expert)
        return self.run.logit_rows if self._is_in_head else self.run.rows

    @cached_property
    def _is_in_head(self) -> bool:
        """Some heads have a layer before the last, which an engine also runs only for logits."""
        sizes = [
            len(next(iter(each.values())).output) for each in self.run.calls(self.name).values()
        ]
        only_logits = sizes == list(map(len, self.run.logit_rows)) != self.run.step_sizes
        return self._layer.kind == "head" or (only_logits and "head." in self.name)

    @property
    def runs_in_every_step(self) -> bool:
        return expert_of(self.name) is None

    def rows(self, step: int) -> Tensor:
        return self._rows_by_step[step]

    def _results(self, rows: Tensor, rank: int) -> Tensor:
        outputs = {step: by_rank[rank].whole_output for step, by_rank in self.samples.items()}
        if whole := {step: each for step, each in outputs.items() if each is not None}:
            results = {step: by_rank[rank].result for step, by_rank in self.calls.items()}
            return self._gather(rows, results | whole, self._index_in_step)
        return self.gather(rows, rank, lambda call: call.result)

    def _engine_output(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The layer's whole output, with the ranks' parts added up or joined in `dtype`."""
        calls = self.first_calls
        first, pieces = calls[min(calls)], [self._results(rows, rank).to(dtype) for rank in calls]
        is_whole = first.adapted is None and (first.all_reduced or first.output_quantization)
        if first.shard.ranks > 1 and not is_whole:
            pieces = [sum(pieces[1:], pieces[0])]
        indices = (call.out_indices for call in calls.values())
        output = join_outputs(zip(pieces, indices, strict=False), self._layer.out_features)
        bias = self._weight.bias if first.bias_deferred else None
        return output if bias is None else output + bias.to(dtype)

    def _in_lockstep(self, reference: ReferencePass, x: Tensor) -> Tensor:
        batch = reference.batch
        among: Tensor | slice = slice(None)
        if self._layer.kind == "head":
            among = batch.has_logits
        elif self._is_in_head:
            reference.offer(self.name, x[batch.has_logits], batch.has_logits)
            output = x.new_zeros(len(x), self._layer.out_features)
            output[batch.has_logits] = self._engine_output(batch.rows[batch.has_logits], x.dtype)
            return output
        elif expert_of(self.name) is not None:
            among = torch.isin(batch.rows, torch.cat(list(self._rows_by_step)))
        rows = batch.rows[among]
        if len(x) == len(rows):
            reference.offer(self.name, x, among)
            return self._engine_output(rows, reference.dtype)
        return self._out_of_lockstep(x, len(rows))

    def _out_of_lockstep(self, x: Tensor, tokens: int) -> Tensor:
        if self.required:
            raise REFUSALS["not-by-token"].error(self.name, rows=len(x), tokens=tokens)
        return self._weight(x, x.dtype)

    def attach(self, reference: ReferencePass) -> None:
        reference.layer_outputs[self.name] = lambda x: self._in_lockstep(reference, x)
        if self.calls and next(iter(self.first_calls.values())).adapted is not None:
            reference.adapted_by_engine.add(self.name)

    def actual(self, rows: Tensor, part: str) -> Iterator[Actual]:
        for rank, first in self.first_calls.items():
            yield (rank,), self.gather(rows, rank, lambda call: call.input), first.shard.columns

    def _comparisons(self) -> Iterator[dict[int, Tensor]]:
        """For each comparison, the indices of the rows that it takes from each of its steps."""
        if self._layer.scheme.depends_on_batch:
            # The reference must see the whole of the same batch to find the same scale.
            yield from ({step: torch.arange(len(self.rows(step)))} for step in self.calls)
            return
        group, count = dict[int, Tensor](), 0
        for step in self.calls:
            if count * self._layer.out_features > _OUTPUTS_PER_COMPARISON:
                yield group
                group, count = {}, 0
            group[step] = self.checked(step)
            count += len(group[step])
        yield group

    def _adapters(self, rows: Tensor) -> list[tuple[LayerAdapter, Tensor]]:
        """This layer's part of each adapter that has one, and which of the rows it is for."""
        reference = self._reference
        return [
            (adapter.layers[path], self.run.adapter_of[rows] == adapter.request.number)
            for adapter in reference.adapters
            for path, ref in reference.modules.items()
            if ref.name == self.name and path in adapter.layers
        ]

    def _as_finding(self, rows: Tensor, step: int, comparison: Comparison) -> Finding:
        stage, measure, ranks, distance = comparison
        finding = self.finding(stage, measure, rows, ranks, distance)
        return finding if finding.token else replace(finding, step=step)

    def _compare_rows(self, group: dict[int, Tensor], evaluate: Evaluate) -> Iterator[Finding]:
        rows = torch.cat([self.recorded_rows(step)[index] for step, index in group.items()])
        calls = {
            rank: join_rows([take_rows(self.calls[s][rank], at) for s, at in group.items()])
            for rank in self.calls[min(group)]
        }
        as_finding = partial(self._as_finding, rows, min(group))
        if self._method:
            steps = torch.cat([torch.full_like(at, step) for step, at in group.items()])
            where = self._weight.bias, self._device, as_finding
            yield from compare_method_calls(self._reference, self.name, calls, steps, *where)
            return
        yield from map(as_finding, compare_calls(self._layer, calls, evaluate, self._device))
        if any(call.adapted is not None for call in calls.values()):
            adapters = self._adapters(rows)
            yield from map(as_finding, compare_adapters(calls, self._layer.out_features, adapters))

    def _compare_layer(self) -> Iterator[Finding]:
        evaluate = self._reference.evaluator(self.name, self._device)
        for group in self._comparisons():
            yield from (findings := list(self._compare_rows(group, evaluate)))
            # The sums are of the input as it was recorded, and of the weight as it is stored.
            has_departed = any(each.departures for each in findings)
            has_sums = not ((self._method and self._method.inputs) or has_departed)
            if self.run.sampling and has_sums and not self._layer.scheme.depends_on_batch:
                bounds = (each.distance.bound for each in findings if each.measure == "rms")
                yield from self._compare_other_rows(group, evaluate, max(bounds, default=0.0))

    def _sums(self, step: int, rank: int) -> RowSums | None:
        if step in self.samples:
            return self.samples[step][rank].sums
        call = self.calls[step][rank]
        return call.row_sums() if len(call.output) > ROWS_PER_STEP else None

    def _compare_other_rows(
        self, steps: Iterable[int], evaluate: Evaluate, bound: float
    ) -> Iterator[Finding]:
        """The rows that were not kept. `bound` is the largest on a row that was."""
        first = self.first_calls
        if not (steps := [step for step in steps if self._sums(step, min(first))]):
            return
        zeros = torch.zeros(1, self._layer.in_features, dtype=self._reference.model.dtype)
        layer = evaluate(zeros.to(self._device), None)
        sums = {
            rank: map_tensors(
                lambda *parts: torch.cat(parts), *(self._sums(s, rank) for s in steps)
            )
            for rank in first
        }
        step_of = [s for s in steps for _ in range(-(-len(self.rows(s)) // ROWS_PER_SUM))]
        for rank, call in first.items():
            own, columns = sums[rank], call.shard.resized(layer.weight.shape[1]).columns
            if call.all_reduced:
                x, columns = torch.cat([each.operand for each in sums.values()], 1), slice(None)
                own = replace(own, operand=x)
            if len(call.out_indices):
                distance = compare_row_sums(own, layer, columns, call.out_indices, bound)
                assert distance.by_row is not None
                step = step_of[distance.by_row.argmax()]
                yield self.finding_of_no_token("output", SUMS, step, [rank], distance)

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        if not self.calls:  # No token chose this expert, so the reference has not called it either.
            return
        # In a large model the reference follows only the kept rows, and none may choose an expert.
        kept = (self.run.is_kept[rows].any() for rows in self._rows_by_step)
        if expert_of(self.name) is None or self._errors or any(kept):
            yield from self.compare_op("input")
        yield from self.compare_wiring(model.served)
        yield from self._compare_layer()

    def failed_op(
        self, finding: Finding, reference: Reference, expected_at: ExpectedAt
    ) -> FailedOp | None:
        if finding.stage == "input" or not finding.token:
            return super().failed_op(finding, reference, expected_at)
        if self._method:  # `replay` runs only our own kernels.
            return None
        rows, calls = self.rows(finding.step), self.calls[finding.step]
        row = int(torch.searchsorted(self.recorded_rows(finding.step), finding.token.row))
        op = failed_layer(self._layer, calls, row, finding, reference)
        place = {"step_size": len(rows), "row": int(torch.searchsorted(rows, finding.token.row))}
        return op and replace(op, settings={**op.settings, **place})


class _UnlabelledLayerSite(LinearSite):
    """Its rows are not the tokens of a step, so they are numbered from 0 in each call."""

    has_token_rows = False

    def rows(self, step: int) -> Tensor:
        return torch.arange(max(len(c.output) for c in self.run.calls(self.name)[step].values()))

    @property
    def runs_in_every_step(self) -> bool:
        return False

    def can_compare(self, rows: Tensor) -> Tensor:
        return torch.ones_like(rows, dtype=torch.bool)

    in_slope = can_compare

    def positions(self) -> Tensor:
        """Each row may attend to all others."""
        count = len(self.rows(min(self.calls)))
        return torch.full([count], count)

    def _sums(self, step: int, rank: int) -> RowSums | None:
        return None

    def check_calls(self) -> Iterator[Finding]:
        if not self.calls:
            yield self.wrong_call("calls missing")

    def _comparisons(self) -> Iterator[dict[int, Tensor]]:
        return ({step: torch.arange(len(self.rows(step)))} for step in self.calls)

    def finding(
        self, stage: Stage, measure: str, rows: Tensor, ranks: Iterable[int], distance: Distance
    ) -> Finding:
        return self.finding_of_no_token(stage, measure, min(self.calls), ranks, distance)

    def failed_op(
        self, finding: Finding, reference: Reference, expected_at: ExpectedAt
    ) -> FailedOp | None:
        calls = self.calls[finding.step]
        return None if self._method else failed_layer(self._layer, calls, 0, finding, reference)


class TowerLayerSite(_UnlabelledLayerSite):
    """A layer of a vision tower. It runs once, on the patches of a workload's one image."""

    def check_calls(self) -> Iterator[Finding]:
        if any(request.image for request in self.run.requests.values()):
            yield from super().check_calls()

    def gather(self, rows: Tensor, rank: int, tensor_of: Callable[[Any], Tensor]) -> Tensor:
        return tensor_of(self.first_calls[rank])[rows]

    def _in_lockstep(self, reference: ReferencePass, x: Tensor) -> Tensor:
        rows = self.rows(min(self.calls))
        if len(x) != len(rows):
            return self._out_of_lockstep(x, len(rows))
        reference.on_values(self.name, "", Expected(rows, x, ops_behind(x)))
        return self._engine_output(rows, reference.dtype)


class AbsorbedLayerSite(_UnlabelledLayerSite):
    """MLA's `kv_b_proj`. It runs only in prefill, and there also on tokens from the cache."""

    def _in_lockstep(self, reference: ReferencePass, x: Tensor) -> Tensor:
        """The engine has no output for decoded tokens, so the layer is a part of attention too."""
        if self._method and self._method.inputs and not reference.is_precise:
            # vLLM quantizes this input in prefill and not in decode. The bound of attention is
            # measured between the reference's two passes, and so allows for either.
            evaluate = self._reference.evaluator(self.name, self._device)
            return evaluate(x.to(self._device), None).output.cpu()
        return self._weight(x, reference.dtype)

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        return self._compare_layer()
