"""The recordings of all ranks for one workload, with each row matched to its token.

The engine computes the tokens in batches that mix requests, and the reference computes them
sequence by sequence. The rows' numbers are what lets the two be compared.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .recording import Recording
from .requests import Request
from .sequences import TokenSequence, check_inputs, find_sequences

ROWS_PER_STEP = 16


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


@dataclass(frozen=True)
class EngineRun:
    recordings: Sequence[Recording]  # one for each rank
    requests: Mapping[str, Request]  # by vLLM's id, with their answers
    workload: str = ""
    # With a seed, the costly comparisons check only `ROWS_PER_STEP` rows of each step.
    sample_seed: int | None = None
    logprobs_mode: str = "raw_logprobs"  # as in vLLM's arguments

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(range(len(self.recordings)))

    @property
    def steps(self) -> range:
        return range(len(self.recordings[0].steps))

    @cached_property
    def sequences(self) -> list[TokenSequence]:
        """Raises a `ScheduleError` if the engine did not run just the requests' tokens."""
        check_inputs([each.steps for each in self.recordings], self.requests)
        return find_sequences(self.recordings[0].steps, self.requests)

    @cached_property
    def step_sizes(self) -> list[int]:
        return [sum(each.count for each in step.scheduled) for step in self.recordings[0].steps]

    @cached_property
    def rows(self) -> Sequence[Tensor]:
        """For each step, the numbers of its rows."""
        return torch.split(torch.arange(sum(self.step_sizes)), self.step_sizes)

    @cached_property
    def logit_rows(self) -> Sequence[Tensor]:
        """For each step, those that get logits: each request's last token, and its drafts."""
        found = []
        for step, rows in zip(self.recordings[0].steps, self.rows, strict=True):
            ends = zip(step.scheduled, accumulate(s.count for s in step.scheduled), strict=True)
            found.append(rows[[at for s, end in ends for at in range(end - 1 - s.drafts, end)]])
        return found

    @cached_property
    def step_of(self) -> Tensor:
        """For each row, its step."""
        return torch.repeat_interleave(torch.tensor(self.step_sizes))

    @cached_property
    def position_of(self) -> Tensor:
        """For each row, its position in its request."""
        scheduled = (each for step in self.recordings[0].steps for each in step.scheduled)
        return torch.cat([torch.arange(each.start, each.start + each.count) for each in scheduled])

    @cached_property
    def adapter_of(self) -> Tensor:
        """For each row, the number of its request's adapter, or 0."""
        scheduled = (each for step in self.recordings[0].steps for each in step.scheduled)
        pairs = ((self.requests[each.request_id].adapter, each.count) for each in scheduled)
        return torch.cat([torch.full([n], own.number if own else 0) for own, n in pairs])

    @cached_property
    def _calls(self) -> dict[str, dict[int, dict[int, Any]]]:
        calls: dict[str, dict[int, dict[int, Any]]] = defaultdict(dict)
        for rank, recording in enumerate(self.recordings):
            for number, step in enumerate(recording.steps):
                for name, call in step.calls.items():
                    calls[name].setdefault(number, {})[rank] = call
        return calls

    def site_order(self) -> list[str]:
        """Every recorded site, in the order in which the engine computes them."""
        return _merge_orders(step.calls for each in self.recordings for step in each.steps)

    def calls(self, site: str) -> dict[int, dict[int, Any]]:
        """A site's calls by step, and then by rank. Steps without any are left out."""
        return dict(sorted(self._calls.get(site, {}).items()))

    def sites_with(self, call_type: type) -> list[str]:
        steps = ((name, next(iter(calls.values()))) for name, calls in self._calls.items())
        return [name for name, ranks in steps if isinstance(next(iter(ranks.values())), call_type)]

    def release_memory(self) -> None:
        for recording in self.recordings:
            if recording.file:
                recording.file.release()
