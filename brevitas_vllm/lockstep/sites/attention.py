"""Causal attention: the back end's output, given the queries, keys and values that it was handed.

Each query is compared against all earlier keys of its sequence, so a KV cache that loses or mixes
up entries fails here.

Models differ in how they lay out and scale a head, so float queries and keys are not compared with
those in transformers. They belong to the segment before the next layer, which the reference
computes in full. That segment therefore fails too if this site does.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...numerics.bounds import attention_bound, closest, relative_error, segment_bound
from ..engine_run import EngineRun
from ..failure_file import FailedOp
from ..findings import Finding
from ..reference import Reference
from ..rows import join_rows
from ..segment_model import SegmentModel
from .base import Site

_QUERIES_PER_TILE = 128


@dataclass(frozen=True)
class AttentionCall:
    """The tensors are [tokens, this rank's heads, head size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    # What vLLM's model asked of the back end.
    scale: float
    sliding_window: int | None
    alibi_slopes: tuple[float, ...] | None
    quantized_cache: bool = False


def _mask(call: AttentionCall, positions: Tensor, length: int) -> Tensor:
    """What to add to the scores of the queries at `positions`, as [heads or 1, queries, keys]."""
    distance = positions[:, None] - torch.arange(length)
    slopes = torch.tensor(call.alibi_slopes or [0.0], dtype=torch.float64)
    hidden = (distance < 0) | (distance >= (call.sliding_window or length))
    return (-slopes[:, None, None] * distance).masked_fill(hidden, -torch.inf)


def _attend(call: AttentionCall, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The output with every rounding that a sound back end may make, and in float64.

    The call has the keys and values of one whole sequence, and its queries at `positions`.
    """
    dtype, heads = call.query.dtype, call.query.shape[1]
    query, key, value = (
        x.repeat_interleave(heads // x.shape[1], dim=1).transpose(0, 1).double()
        for x in (call.query, call.key, call.value)
    )
    mask = _mask(call, positions, len(call.key))
    precise = (query @ key.mT * call.scale + mask).softmax(-1) @ value
    # Eager attention rounds most: its scores, its probabilities and its output.
    largest = torch.finfo(dtype).max
    scores = (query.float() @ key.float().mT * call.scale).clamp(-largest, largest).to(dtype)
    probabilities = (scores.float() + mask.float()).softmax(-1).to(dtype)
    rounded = (probabilities.float() @ value.float()).to(dtype)
    return rounded.transpose(0, 1).flatten(1), precise.transpose(0, 1).flatten(1)


def query_tiles(site: Site) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The rows to check, a few of one sequence at a time, with their positions and keys' rows."""
    checked = torch.zeros_like(site.run.step_of, dtype=torch.bool)
    for step in site.calls:
        checked[site.rows(step)[site.sample(step)]] = True
    for sequence in site.run.sequences:
        rows = torch.tensor(sequence.rows)
        own = checked[rows[sequence.first_own :]].nonzero()[:, 0] + sequence.first_own
        for positions in own.split(_QUERIES_PER_TILE) if len(own) else ():
            yield rows[positions], positions, rows[: positions[-1] + 1]


class AttentionSite(Site):
    kind = "attention"

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        return (cls(name, run, required=False) for name in run.sites_with(AttentionCall))

    def _all_rows(self, rank: int) -> Any:
        return join_rows([by_rank[rank] for by_rank in self.calls.values()])

    def _compare_rank(self, rank: int) -> Finding:
        whole, pieces = self._all_rows(rank), []
        for queries, positions, keys in query_tiles(self):
            call = replace(
                whole, query=whole.query[queries], key=whole.key[keys], value=whole.value[keys]
            )
            pieces.append((queries, *_attend(call, positions)))
        rows, rounded, precise = map(torch.cat, zip(*pieces, strict=True))
        bound = attention_bound(segment_bound(rounded, precise), self.keys_of(rows))
        distance = closest(relative_error(whole.output[rows].flatten(1), precise), bound)
        return self.finding("output", "relative", rows, [rank], distance)

    def compare(self, model: SegmentModel) -> Iterator[Finding]:
        return map(self._compare_rank, self.first_calls)

    def failed_op(self, finding: Finding) -> FailedOp | None:
        """It has the worst token's query, and the keys and values up to the end of its chunk."""
        assert finding.token
        # `replay` has no quantized cache, and so would not show the fault.
        if self.first_calls[finding.ranks[0]].quantized_cache:
            return None
        row, position = finding.token.row, finding.token.position
        sequence = next(each for each in self.run.sequences if row in each.rows[each.first_own :])
        rows = torch.tensor(sequence.rows)
        rows = rows[self.run.step_of[rows] <= finding.step]
        whole = self._all_rows(finding.ranks[0])
        call = replace(
            whole, query=whole.query[[row]], key=whole.key[rows], value=whole.value[rows]
        )
        settings = {
            "position": position,
            "chunks": self.run.step_of[rows].unique_consecutive(return_counts=True)[1].tolist(),
            **{name: getattr(call, name) for name in ("scale", "sliding_window", "alibi_slopes")},
        }
        return FailedOp(
            "attention",
            settings,
            {"query": call.query, "key": call.key, "value": call.value},
            whole.output[[row]].flatten(1),
            _attend(call, torch.tensor([position]))[1],
            finding.distance.bound,
        )
