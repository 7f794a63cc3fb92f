"""The recordings of all ranks together, with each row matched to its token.

Lay all requests end to end, and each token has one index. The engine computes the tokens in
batches that mix requests, and the reference computes them request by request. Token indices are
what lets the two be compared row for row.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .recording import Recording, Step
from .requests import Request


def by_token(pieces: Iterable[tuple[Tensor, Tensor]], tokens: int = 0) -> Tensor:
    """Join pairs of token indices and their rows, in the order of the indices.

    A token that no piece has gets zeros, and one that several have gets the last one's row.
    """
    pieces = list(pieces)
    size = max(tokens, *(int(indices.max()) + 1 for indices, _ in pieces))
    joined = pieces[0][1].new_zeros(size, *pieces[0][1].shape[1:])
    for indices, rows in pieces:
        joined[indices] = rows
    return joined


def _merge_orders(sequences: Iterable[Iterable[str]]) -> list[str]:
    """One order for all names, in which a new name goes just before the next one that is known."""
    order: list[str] = []
    for sequence in sequences:
        known, new = set(order), list[str]()
        for name in sequence:
            if name not in known:
                new.append(name)
            elif new:
                index = order.index(name)
                order[index:index], new = new, []
        order += new
    return order


class EngineRun:
    def __init__(self, recordings: Sequence[Recording], requests: Mapping[str, Request]) -> None:
        """`requests` are by vLLM's id, and have every token that was fed to the model."""
        self.recordings, self.requests = recordings, requests
        self.ranks = tuple(range(len(recordings)))
        self.steps = range(len(recordings[0].steps))
        lengths = [len(request.tokens) for request in requests.values()]
        self.num_tokens = sum(lengths)
        self._first_index = dict(zip(requests, accumulate(lengths, initial=0), strict=False))
        self._calls: dict[str, dict[int, dict[int, Any]]] = defaultdict(dict)
        for rank, recording in enumerate(recordings):
            for number, step in enumerate(recording.steps):
                for name, call in step.calls.items():
                    self._calls[name].setdefault(number, {})[rank] = call

    def site_order(self) -> list[str]:
        """Every recorded site, in the order in which the engine computes them."""
        return _merge_orders(step.calls for each in self.recordings for step in each.steps)

    def calls(self, site: str) -> dict[int, dict[int, Any]]:
        """A site's calls by step, and then by rank. Steps without any are left out."""
        return dict(sorted(self._calls.get(site, {}).items()))

    def sites_with(self, call_type: type) -> list[str]:
        steps = ((name, next(iter(calls.values()))) for name, calls in self._calls.items())
        return [name for name, ranks in steps if isinstance(next(iter(ranks.values())), call_type)]

    def request_indices(self, request_id: str) -> Tensor:
        """The token index of each of a request's tokens."""
        return self._first_index[request_id] + torch.arange(len(self.requests[request_id].tokens))

    def _indices_by_request(self, step: int) -> list[Tensor]:
        scheduled = self.recordings[0].steps[step].scheduled
        return [self.request_indices(s.request_id)[s.start : s.start + s.count] for s in scheduled]

    def token_indices(self, step: int) -> Tensor:
        """The token index of each row of a step's batch."""
        return torch.cat(self._indices_by_request(step))

    def sampled_indices(self, step: int) -> Tensor:
        """Those of the rows that get logits, which are the last of each request in the step."""
        return torch.stack([indices[-1] for indices in self._indices_by_request(step)])

    def _step_problems(self, step: Step) -> Iterator[str]:
        row = 0
        for scheduled in step.scheduled:
            request = self.requests.get(scheduled.request_id, Request([]))
            positions = list(range(scheduled.start, scheduled.start + scheduled.count))
            rows, row = slice(row, row + scheduled.count), row + scheduled.count
            if positions[-1] >= len(request.tokens):
                yield "tokens that are in no request"
            elif step.input_ids and step.input_ids[rows] != [request.tokens[p] for p in positions]:
                yield "other tokens than were scheduled"
            # The patches of an image share positions, so later tokens have smaller ones.
            elif step.positions and not request.image and step.positions[rows] != positions:
                yield "other positions than were scheduled"

    def schedule_problems(self) -> Iterator[tuple[int, int, str]]:
        """The step, rank and cause wherever the engine did not run just the requests' tokens.

        Token indices mean nothing after the first of these.
        """
        schedule = [step.scheduled for step in self.recordings[0].steps]
        for rank, recording in enumerate(self.recordings):
            if [step.scheduled for step in recording.steps] != schedule:
                yield 0, rank, "other batches than the first rank ran"
            for number, step in enumerate(recording.steps):
                yield from ((number, rank, problem) for problem in self._step_problems(step))
        computed = {index for step in self.steps for index in self.token_indices(step).tolist()}
        if len(computed) < self.num_tokens:
            yield len(self.steps), 0, "tokens that were never run"
