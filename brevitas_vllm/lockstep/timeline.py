"""Which token of which request each recorded row belongs to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .recording import Step
from .requests import Request


class TimelineError(Exception):
    """The engine did not run the tokens that were asked for."""

    def __init__(self, step: int, measure: str) -> None:
        super().__init__(measure)
        self.step = step


@dataclass(frozen=True)
class Timeline:
    """Where each token of each step lies in the requests, when those are laid end to end."""

    requests: Sequence[Request]
    places: list[Tensor]
    last_places: list[Tensor]  # of each request's last token in the step

    def spans(self) -> Iterator[tuple[Request, Tensor]]:
        start = 0
        for request in self.requests:
            yield request, torch.arange(start, start + len(request.tokens))
            start += len(request.tokens)


def trace(steps: Sequence[Step], requests: Sequence[Request]) -> Timeline:
    """Work out the batches from tokens and positions alone, whatever vLLM's scheduler did."""
    lengths = [len(request.tokens) for request in requests]
    done = [0] * len(requests)
    places, last_places = [], []
    for number, step in enumerate(steps):
        here: list[int] = []
        last: dict[int, int] = {}
        owner = -1
        for token, position in zip(step.tokens, step.positions, strict=True):
            waiting = [at for at, r in enumerate(requests) if r.tokens[done[at] :][:1] == [token]]
            # The tokens of an image share positions, so those of its request fall behind.
            fits = [at for at in waiting if done[at] == position] or [
                at for at in waiting if requests[at].image and done[at] > position
            ]
            if not fits:
                raise TimelineError(number, f"token {token} at {position} is no request's next")
            owner = owner if owner in fits else fits[0]
            here.append(sum(lengths[:owner]) + done[owner])
            last[owner] = here[-1]
            done[owner] += 1
        places.append(torch.tensor(here))
        last_places.append(torch.tensor(list(last.values())))
    if done != lengths:
        raise TimelineError(len(steps), "tokens that were never run")
    return Timeline(requests, places, last_places)
