"""The recordings of all ranks for one workload, with each row matched to its token.

The engine computes the tokens in batches that mix requests, and the reference computes them
sequence by sequence. The rows' numbers are what lets the two be compared.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...utils.nested import map_tensors
from ...utils.ordering import merge_orders
from .recording import Recording, Step
from .requests import Request
from .sampling import RowSampling, Sample
from .sequences import TokenSequence, check_inputs, find_sequences


@dataclass(frozen=True)
class EngineRun:
    recordings: Sequence[Recording]  # one for each rank
    requests: Mapping[str, Request]  # by vLLM's id, with their answers
    workload: str = ""
    sampling: RowSampling | None = None  # Without it, every row is kept.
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
    def is_kept(self) -> Tensor:
        """For each row, whether every site has it."""
        kept = torch.full_like(self.step_of, self.sampling is None, dtype=torch.bool)
        for step, rows in enumerate(self.rows if self.sampling else ()):
            assert self.sampling
            kept[rows[self.sampling.rows(step, len(rows))]] = True
        return kept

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
        return merge_orders(step.calls for each in self.recordings for step in each.steps)

    def calls(self, site: str) -> dict[int, dict[int, Any]]:
        """A site's calls by step, and then by rank. Steps without any are left out."""
        return dict(sorted(self._calls.get(site, {}).items()))

    def _any_calls(self) -> Iterator[tuple[str, Any]]:
        steps = ((name, next(iter(calls.values()))) for name, calls in self._calls.items())
        return ((name, next(iter(ranks.values()))) for name, ranks in steps)

    def sites_with(self, call_type: type) -> list[str]:
        return [name for name, call in self._any_calls() if isinstance(call, call_type)]

    def samples(self, site: str) -> dict[int, dict[int, Sample]]:
        """Like `calls`, for those of which only some rows were kept."""
        found: dict[int, dict[int, Sample]] = {}
        for step, by_rank in self.calls(site).items() if self.sampling else ():
            for rank in by_rank:
                if sample := self.recordings[rank].steps[step].samples.get(site):
                    found.setdefault(step, {})[rank] = sample
        return found

    def ops_of_kind(self, kind: str) -> list[str]:
        return [name for name, call in self._any_calls() if getattr(call, "kind", None) == kind]

    def without_values(self) -> "EngineRun":
        """A copy that holds no file. It has the shapes, and whole numbers such as the routing."""

        def shape(x: Tensor) -> Tensor:
            return x.to("meta") if x.is_floating_point() else x.clone() if x.ndim > 1 else x

        def steps(recording: Recording) -> list[Step]:
            return [
                replace(s, calls=map_tensors(shape, s.calls), samples={}, prompt_logits={})
                for s in recording.steps
            ]

        recordings = [replace(x, steps=steps(x), probes={}, file=None) for x in self.recordings]
        return replace(self, recordings=recordings)

    def discard_files(self) -> None:
        """Frees their disk space at once. All recorded values are then zero."""
        for recording in self.recordings:
            if recording.file:
                recording.file.discard()

    def release_memory(self) -> None:
        for recording in self.recordings:
            if recording.file:
                recording.file.release()
