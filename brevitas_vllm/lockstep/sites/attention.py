"""Attention: transformers' own function, on the engine's queries, keys and values.

The mask, the scale, a soft cap and sinks are all the reference's. Each query attends to the earlier
keys of its sequence as they were computed, so a KV cache that loses or mixes up entries fails here.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...models.names import block_of
from ...numerics.attention import latest_keys
from ...numerics.bounds import unit_roundoff
from ..failure_file import FailedOp
from ..findings import Finding
from ..ops import ATTENTION, ROTARY, Actual
from ..recordings.engine_run import EngineRun
from ..reference_pass import ReferencePass
from ..references.precise import ops_behind, outside_precise_mode, set_ops_behind
from ..references.reference import Reference
from ..references.runner import ReferenceRunner
from ..workloads.base import EVERY_QUERY_UP_TO, FAR_QUERY_STRIDE
from .base import ExpectedAt, Site

_PARTS = {"queries": "query", "keys": "key", "values": "value"}
_STEP_OF_SCALE, _ROWS_FOR_A_LAYOUT = 2.0**-7, 256
_QUERIES_PER_TILE = 128
_SAME_COLUMN = 0.99  # the least cosine between a column of the engine's and the reference's


@dataclass(frozen=True)
class AttentionCall:
    """The tensors are [tokens, this rank's heads, head size].

    A layer that shares another's cache has no keys or values. MLA has no values, and one head of
    keys with only their last, rotated features.
    """

    query: Tensor
    key: Tensor | None
    value: Tensor | None
    output: Tensor
    # What vLLM's model asked of the back end.
    scale: float
    sliding_window: int | None = None
    alibi_slopes: tuple[float, ...] | None = None
    is_plain: bool = False  # whether that is all, so that `replay` can build the layer


@dataclass(frozen=True)
class _Layout:
    """Attention does not change if queries and keys have their features in another order, or if the
    scale is in the queries. vLLM and transformers differ so in some models.
    """

    order: Tensor | None  # for each of the engine's features, which of the reference's it is
    factor: float  # from the engine's queries to the reference's

    @classmethod
    def of(cls, engine: Tensor, reference: Tensor, ratio_of_scales: float) -> "_Layout":
        engine, reference = (x.flatten(0, -2).float().nan_to_num() for x in (engine, reference))
        engine = engine * reference.ne(0).any(1, keepdim=True)
        cosines, order = (
            (engine / engine.norm(dim=0)).T @ (reference / reference.norm(dim=0))
        ).max(1)
        is_moved = bool((order.diff() != 1).any()) and len(order.unique()) == len(order)
        ratio = float(reference.norm() / engine.norm())
        is_in_query = abs(ratio - ratio_of_scales) < abs(ratio - 1)
        return cls(
            order if is_moved and cosines.min() > _SAME_COLUMN else None,
            ratio_of_scales if is_in_query else 1.0,
        )

    def features(self, part: str, size: int, shown: int) -> Tensor | slice:
        """The reference's, of which the engine shows the last ones."""
        is_moved = self.order is not None and part != "values"
        return (
            self.order[size - shown :]
            if self.order is not None and is_moved
            else slice(-shown, None)
        )


def _tiles_of_queries(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, positions: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    """The arguments of attention for one sequence's queries at these positions, a few at a time."""
    for own in positions.split(_QUERIES_PER_TILE):
        length = int(own[-1]) + 1
        # Without a mask, transformers takes attention to be causal.
        causal = latest_keys(own, length, length)[None, None]
        visible = causal if mask is None else mask[:, :, own, :length]
        yield query[:, :, own], key[:, :, :length], value[:, :, :length], visible


def _rounded_again(query: Tensor) -> Tensor:
    """A back end may scale the queries and round them, which moves about a quarter by one bit."""
    signs = 1 - 2 * (torch.arange(query.shape[-1]) % 2)
    wide = query.double() if query.dtype == torch.float32 else query.float()
    return (wide + wide * (signs * 0.6 * unit_roundoff(query.dtype))).to(query.dtype)


class AttentionSite(Site):
    kind = "attention"

    def __init__(self, name: str, run: EngineRun) -> None:
        super().__init__(name, run, required=False)
        self._layout: _Layout | None = None
        self._heads: dict[str, int] = {}  # the reference's, for each part
        self._is_built_wrongly = False

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        names = run.sites_with(AttentionCall)
        in_block = Counter(block_of(f".{name}.") for name in names)
        return (cls(name, run) for name in names if in_block[block_of(f".{name}.")] == 1)

    def _first_head(self, rank: int, part: str) -> int:
        """Ranks may share KV heads, and a model that does not split its heads has all on each."""
        before = list(self.first_calls).index(rank) * self.first_calls[rank].query.shape[1]
        return int(before % self._heads[""] * self._heads[part] // self._heads[""])

    def _shown(self, rows: Tensor, part: str) -> Iterator[tuple[int, Tensor, slice]]:
        """Each rank with its heads, and which of the reference's those are."""
        for rank in self.first_calls:
            heads = self.gather(rows, rank, attrgetter(_PARTS.get(part, "output")))
            start = self._first_head(rank, part)
            yield rank, heads, slice(start, start + heads.shape[1])

    def _fits(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """vLLM may pad heads or their features, and attention is then part of the next op."""
        call = next(iter(self.first_calls.values()))
        heads = call.query.shape[1]
        sizes = call.query.shape[2], call.output.shape[2]
        has_heads = query.shape[1] in (heads, heads * len(self.first_calls))
        return has_heads and sizes == (query.shape[3], value.shape[3])

    def _use_engine_operand(self, reference: ReferencePass, part: str, x: Tensor) -> None:
        """Writes into `x`, since a later layer may share these keys and values."""
        assert self._layout
        call, rows = next(iter(self.first_calls.values())), reference.batch.rows
        if (first := getattr(call, _PARTS[part])) is None:
            return
        by_token, factor = x.transpose(1, 2), self._layout.factor if part == "queries" else 1.0
        features = self._layout.features(part, x.shape[3], first.shape[2])
        is_shared = first.shape[2] < x.shape[3]
        self._heads[part] = 1 if is_shared else x.shape[1]
        own = by_token[:, :, : self._heads[part], features].reshape(len(rows), -1)
        ops = frozenset([ROTARY]) if is_shared else ops_behind(x)
        own = set_ops_behind(own if factor == 1 else own / factor, ops)
        reference.offer(self.name, own, part=part)
        for _, values, heads in self._shown(rows, part):
            values = values.view(*by_token.shape[:2], *values.shape[1:]).to(x.dtype)
            by_token[:, :, slice(None) if is_shared else heads, features] = values * factor
        set_ops_behind(x)

    def _use_engine_operands(
        self, reference: ReferencePass, operands: Sequence[Tensor], scale: float
    ) -> None:
        if self._layout is None:
            batch = reference.batch
            some = (batch.own & self.run.is_kept[batch.rows]).nonzero()[:_ROWS_FOR_A_LAYOUT, 0]
            rank, engine, heads = next(self._shown(batch.rows[some], "queries"))
            own = operands[0].transpose(1, 2).flatten(0, 1)[some, heads]
            self._layout = _Layout.of(engine, own, self.first_calls[rank].scale / scale)
        for part, x in zip(_PARTS, operands, strict=True):
            self._use_engine_operand(reference, part, x)

    def _has_other_settings(self, scale: float, arguments: Mapping[str, Any]) -> bool:
        assert self._layout
        call = next(iter(self.first_calls.values()))
        has_window = arguments.get("sliding_window", call.sliding_window) == call.sliding_window
        return not (has_window and math.isclose(call.scale, scale * self._layout.factor))

    def _far_queries(self, rows: Tensor) -> Tensor:
        """The positions that are compared in a sequence that is too long to compare them all."""
        positions, steps = torch.arange(len(rows)), self.run.step_of[rows]
        at_an_end = (steps != steps.roll(1)) | (steps != steps.roll(-1))
        chosen = at_an_end | (positions % FAR_QUERY_STRIDE == 0)
        return positions[chosen | self.run.is_kept[rows] if self.run.sampling else chosen]

    def _engine_output(self, rows: Tensor, output: Tensor) -> Tensor:
        for _, values, heads in self._shown(rows, ""):
            output[:, :, heads] = values.view(*output.shape[:2], *values.shape[1:])
        return set_ops_behind(output)

    def _attend(
        self,
        reference: ReferencePass,
        attend: Callable[..., Any],
        module: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if len(args) < 3 or not self._fits(*args[:3]):
            return attend(module, *args, **kwargs)
        query, key, value = (x.clone() if 0 in x.stride() else x for x in args[:3])
        self._heads[""] = self._heads["queries"] = query.shape[1]

        # Quantized operands have sites of their own inside `attend`, and those need every row.
        is_quantized, rows = hasattr(module, "brevitas_attention"), reference.batch.rows
        is_far = query.shape[2] > EVERY_QUERY_UP_TO and len(args) == 4 and not is_quantized
        among = outside_precise_mode(self._far_queries)(rows) if is_far else slice(None)

        def attended(query: Tensor) -> Tensor:
            if isinstance(among, slice):
                output: Tensor = attend(module, query, key, value, *args[3:], **kwargs)[0]
                return output.reshape(len(rows), -1)
            tiles = _tiles_of_queries(query, key, value, args[3], among)
            outputs = (attend(module, *each, **kwargs)[0] for each in tiles)
            return torch.cat([*outputs], 1).reshape(len(among), -1)

        if is_quantized:
            output, by_scale = attended(query), None
        else:
            scale = kwargs.get("scaling") or 1 / math.sqrt(query.shape[3])
            outside_precise_mode(self._use_engine_operands)(reference, (query, key, value), scale)
            self._is_built_wrongly = self._has_other_settings(scale, kwargs)
            output, by_scale = (
                attended(query if reference.is_precise else _rounded_again(query)),
                None,
            )
            if reference.is_precise:
                by_scale = (attended(query * (1 + _STEP_OF_SCALE)) - output) / _STEP_OF_SCALE
        # What the reference computes for MLA's keys and values is a part of attention.
        set_ops_behind(output, frozenset([ATTENTION]))
        reference.offer(self.name, output, among, by_scale=by_scale)
        shape = len(query), query.shape[2], query.shape[1], value.shape[3]
        # Any heads that the engine did not show keep the reference's values.
        output = output.new_full(shape, torch.nan) if is_far else output.view(shape)
        return outside_precise_mode(self._engine_output)(rows, output), None

    def attach(self, reference: ReferencePass) -> None:
        reference.model.attention[block_of(f".{self.name}.")] = partial(self._attend, reference)

    def actual(self, rows: Tensor, part: str) -> Iterator[Actual]:
        for rank, values, heads in self._shown(rows, part):
            size = values.shape[2]
            yield (rank,), values.flatten(1), slice(heads.start * size, heads.stop * size)

    def compare(self, model: ReferenceRunner) -> Iterator[Finding]:
        for part in _PARTS:
            yield from self.compare_op("input", part)
        yield from self.compare_op("output")

    def failed_op(
        self, finding: Finding, reference: Reference, expected_at: ExpectedAt
    ) -> FailedOp | None:
        """It has the worst token's query, and the keys and values up to the end of its chunk."""
        assert finding.token
        rank, row = finding.ranks[0], torch.tensor([finding.token.row])
        if finding.stage == "input" or not (call := self.first_calls[rank]).is_plain:
            return super().failed_op(finding, reference, expected_at)
        if self._is_built_wrongly:  # A file would keep the wrong setting after any fix.
            return None
        sequences = self.run.sequences
        sequence = next(each for each in sequences if int(row) in each.rows[each.first_own :])
        rows = torch.tensor(sequence.rows)
        rows = rows[self.run.step_of[rows] <= finding.step]
        settings = {
            "position": finding.token.position,
            "chunks": self.run.step_of[rows].unique_consecutive(return_counts=True)[1].tolist(),
            **{name: getattr(call, name) for name in ("scale", "sliding_window", "alibi_slopes")},
        }
        own = {"query": row, "key": rows, "value": rows}
        inputs = {name: self.gather(at, rank, attrgetter(name)) for name, at in own.items()}
        actual, columns = next(end[1:] for end in self.actual(row, "") if end[0] == finding.ranks)
        expected = expected_at(finding)
        if expected.by_scale is not None:
            inputs["by_scale"] = expected.by_scale[:, columns]
        return FailedOp("attention", settings, inputs, actual, expected.values[:, columns], 0.0)
