"""Checks what lies between quantized layers: norms, attention, residuals and collectives.

The reference runs each request with the engine's outputs in place of its own layers'. So errors
cannot build up, and a bad input names the stretch just before it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.bounds import SAME_IN_FLOAT64, judge_relative, stretch_bound
from .findings import LOGITS, Finding
from .layers import by_rows
from .recording import Call, Recording, Step
from .reference import Reference, Skeleton


class TimelineError(Exception):
    """The engine did not run the tokens that were asked for."""

    def __init__(self, step: int, measure: str) -> None:
        super().__init__(measure)
        self.step = step


@dataclass(frozen=True)
class Timeline:
    """Where each token of each step lies in the requests, when those are laid end to end."""

    sequences: Sequence[list[int]]
    places: list[Tensor]
    last_places: list[Tensor]  # of each request's last token in the step

    def spans(self) -> Iterator[tuple[list[int], slice]]:
        start = 0
        for sequence in self.sequences:
            yield sequence, slice(start, start + len(sequence))
            start += len(sequence)


def trace(steps: Sequence[Step], sequences: Sequence[list[int]]) -> Timeline:
    """Work out the batches from tokens and positions alone, whatever vLLM's scheduler did."""
    done = [0] * len(sequences)
    places, last_places = [], []
    for number, step in enumerate(steps):
        here: list[int] = []
        last: dict[int, int] = {}
        request = -1
        for token, position in zip(step.tokens, step.positions, strict=True):
            fits = [
                index
                for index, sequence in enumerate(sequences)
                if done[index] == position and sequence[position : position + 1] == [token]
            ]
            if not fits:
                raise TimelineError(number, f"token {token} at {position} is no request's next")
            request = request if request in fits else fits[0]
            here.append(sum(map(len, sequences[:request])) + position)
            last[request] = here[-1]
            done[request] += 1
        places.append(torch.tensor(here))
        last_places.append(torch.tensor(list(last.values())))
    if done != list(map(len, sequences)):
        raise TimelineError(len(steps), "tokens that were never run")
    return Timeline(sequences, places, last_places)


def _whole_output(
    calls: Sequence[Call], width: int, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """What the layer's collective should make of the ranks' outputs, computed in `dtype`."""
    first = calls[0]
    if first.result is None and first.shard.ranks > 1:
        output = sum((call.output.to(dtype) for call in calls[1:]), first.output.to(dtype))
    else:
        pieces = [(c.output if c.result is None else c.result, c.rows) for c in calls]
        output = by_rows(pieces, width).to(dtype)
    return output + bias.to("cpu", dtype) if first.bias_deferred and bias is not None else output


def _run_reference(
    reference: Reference, timeline: Timeline, outputs: Mapping[str, Tensor], *, float64: bool
) -> dict[str, Tensor]:
    """What arrives at each layer, and the logits, for all requests end to end."""
    skeleton = Skeleton(reference, float64=float64)
    arrived: dict[str, list[Tensor]] = {}
    for sequence, span in timeline.spans():

        def answer(name: str, x: Tensor, span: slice = span) -> Tensor:
            arrived.setdefault(name, []).append(x.clone())
            return outputs[name][span]

        logits = skeleton.logits(sequence, answer)
        arrived.setdefault(LOGITS, []).append(logits)
    return {name: torch.cat(parts) for name, parts in arrived.items()}


def first_float_difference(a: Reference, b: Reference, step: Step) -> str | None:
    """Where two references' float parts first differ, given the layers' outputs in one request.

    Both run the same code in float64, so they are held far closer than an engine can be.
    """
    timeline = trace([step], [step.tokens])
    outputs = {}
    for name, call in step.calls.items():
        output = call.output if call.result is None else call.result
        outputs[name] = output.double().expand(len(step.tokens), -1)
    ours, theirs = (_run_reference(r, timeline, outputs, float64=True) for r in (a, b))
    for name, expected in theirs.items():
        if not judge_relative(ours[name].double(), expected, SAME_IN_FLOAT64).ok:
            return name
    # A few tokens say little about far positions, so the frequencies are compared themselves.
    buffers = dict(a.model.named_buffers())
    for name, buffer in (dict(b.model.named_buffers()) | dict(b.buffers)).items():
        if name in buffers and not torch.equal(buffers[name].to(buffer), buffer):
            return name
    return None


def judge_stretches(
    reference: Reference,
    recordings: Sequence[Recording],
    timeline: Timeline,
    biases: Mapping[str, Tensor | None],
    dtype: torch.dtype,
) -> Iterator[Finding]:
    """Findings come in the order in which the reference calls its layers."""
    steps = list(zip(*(recording.steps for recording in recordings), strict=True))
    tokens = sum(map(len, timeline.sequences))

    def places(name: str) -> list[Tensor]:
        """An engine takes only each request's last token through the head."""
        at_the_end = name == LOGITS or reference.layers[name].kind == "head"
        return timeline.last_places if at_the_end else timeline.places

    def run(dtype: torch.dtype) -> dict[str, Tensor]:
        outputs = {}
        for name, layer in reference.layers.items():
            width = layer.columns if layer.kind == "embedding" else layer.rows
            outputs[name] = torch.zeros(tokens, width, dtype=dtype)
            for at, ranks in zip(places(name), steps, strict=True):
                calls = [step.calls[name] for step in ranks if name in step.calls]
                outputs[name][at] = _whole_output(calls, width, biases[name], dtype)
        return _run_reference(reference, timeline, outputs, float64=dtype == torch.float64)

    served, precise = run(dtype), run(torch.float64)
    for name, expected in precise.items():
        exact = not expected.is_floating_point()
        bound = 0.0 if exact else stretch_bound(served[name].to(dtype), expected)
        for number, (at, ranks) in enumerate(zip(places(name), steps, strict=True)):
            for rank, step in enumerate(ranks):
                if call := step.calls.get(name):
                    x = call.x.double() if exact else call.x
                    distance = judge_relative(x, expected[at], bound, call.shard.columns)
                    yield Finding(name, "input", "relative", number, (rank,), distance)
                elif name == LOGITS and step.logits is not None:
                    distance = judge_relative(step.logits, expected[at], bound)
                    yield Finding(name, "output", "relative", number, (rank,), distance)
