"""Causal attention: the back end's output, given the queries, keys and values that it was handed.

Each query is compared against all earlier keys of its request, so a KV cache that loses or mixes
up entries fails here.

Models differ in how they lay out and scale a head, so the queries and keys themselves are not
compared with those in transformers. They belong to the segment before the next layer, which the
reference computes in full. That segment therefore fails too if this site does.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...numerics.bounds import compare_relative, segment_bound
from ..engine_run import EngineRun, by_token
from ..findings import Finding
from ..reference import Reference
from ..replay import Expected
from .base import Site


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


def _mask(call: AttentionCall, length: int) -> Tensor:
    """What to add to the scores of a whole request, as [heads or 1, queries, keys]."""
    distance = torch.arange(length)[:, None] - torch.arange(length)
    slopes = torch.tensor(call.alibi_slopes or [0.0], dtype=torch.float64)
    hidden = (distance < 0) | (distance >= (call.sliding_window or length))
    return (-slopes[:, None, None] * distance).masked_fill(hidden, -torch.inf)


def _attend(call: AttentionCall, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """One request's output with every rounding that a sound back end may make, and in float64."""
    dtype, heads = call.query.dtype, call.query.shape[1]
    query, key, value = (
        x[tokens].repeat_interleave(heads // x.shape[1], dim=1).transpose(0, 1).double()
        for x in (call.query, call.key, call.value)
    )
    mask = _mask(call, len(tokens))
    precise = scaled_dot_product_attention(query, key, value, mask, scale=call.scale)
    # Eager attention rounds most: its scores, its probabilities and its output.
    largest = torch.finfo(dtype).max
    scores = (query.float() @ key.float().mT * call.scale).clamp(-largest, largest).to(dtype)
    probabilities = (scores.float() + mask.float()).softmax(-1).to(dtype)
    rounded = (probabilities.float() @ value.float()).to(dtype)
    return rounded.transpose(0, 1).flatten(1), precise.transpose(0, 1).flatten(1)


class AttentionSite(Site):
    kind = "attention"
    call_type = AttentionCall

    @classmethod
    def find(cls, reference: Reference, run: EngineRun, device: torch.device) -> Iterator[Site]:
        return (cls(name, run, required=False) for name in run.sites_with(AttentionCall))

    def _compare_rank(self, rank: int) -> Iterator[Finding]:
        calls = {step: ranks[rank] for step, ranks in self.calls.items()}
        inputs = {
            name: by_token((self.token_indices(s), getattr(c, name)) for s, c in calls.items())
            for name in ("query", "key", "value")
        }
        whole = replace(calls[0], **inputs)
        requests = [_attend(whole, self.run.request_indices(r)) for r in self.run.requests]
        rounded, precise = map(torch.cat, zip(*requests, strict=True))
        bound = segment_bound(rounded, precise)
        for step, call in calls.items():
            rows = precise[self.token_indices(step)]
            distance = compare_relative(call.output.flatten(1), rows, bound)
            yield self.finding("output", "relative", step, [rank], distance)

    def compare(self, expected: Expected) -> Iterator[Finding]:
        for rank in self.calls[0]:
            yield from self._compare_rank(rank)
