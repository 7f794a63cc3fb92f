"""Lockstep: the whole comparison of an engine's recordings with a reference."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..numerics.bounds import Distance
from ..sharding import Shard
from .findings import LOGITS, STAGES, Finding
from .layers import judge_calls
from .recording import Call, Recording, Step, kept
from .reference import Reference, Skeleton
from .stretches import TimelineError, judge_stretches, trace


def _gaps(names: Sequence[str], recordings: Sequence[Recording]) -> Iterator[Finding]:
    """What no rank recorded. Without this, an engine that recorded nothing would pass."""
    everyone = tuple(range(len(recordings)))
    for number, ranks in enumerate(zip(*(r.steps for r in recordings), strict=True)):
        recorded = {name for step in ranks for name in step.calls}
        if any(step.logits is not None for step in ranks):
            recorded.add(LOGITS)
        for name in (*names, LOGITS):
            if name not in recorded:
                yield Finding(name, "call", "calls missing", number, everyone, Distance(1, 0))


@torch.no_grad()
def lockstep(
    reference: Reference,
    recordings: Sequence[Recording],
    sequences: Sequence[list[int]],
    dtype: torch.dtype,
    device: torch.device,
) -> list[Finding]:
    """Every comparison, in the model's order, so that the first failure is the cause.

    `sequences` are the tokens that each request fed to the model. `device` is the engine's.
    """
    try:
        timeline = trace(recordings[0].steps, sequences)
    except TimelineError as error:
        return [Finding("tokens", "call", str(error), error.step, (0,), Distance(1, 0))]
    if gaps := list(_gaps(list(reference.layers), recordings)):
        return gaps

    findings: list[Finding] = []
    biases: dict[str, Tensor | None] = {}
    for name, layer in reference.layers.items():
        evaluate = reference.evaluator(name, device)
        for number in range(len(timeline.places)):
            steps = (recording.steps[number] for recording in recordings)
            calls = {
                rank: step.calls[name] for rank, step in enumerate(steps) if name in step.calls
            }
            findings += judge_calls(layer, number, calls, evaluate, device)
        first_calls = (recording.steps[0].calls.get(name) for recording in recordings)
        deferred = any(call and call.bias_deferred for call in first_calls)
        x = torch.ones(1, layer.columns, dtype=dtype, device=device)
        biases[name] = evaluate(x, None).bias if deferred else None

    between = list(judge_stretches(reference, recordings, timeline, biases, dtype))
    order = {name: at for at, name in enumerate(dict.fromkeys(f.layer for f in between))}
    return sorted(between + findings, key=lambda f: (order[f.layer], STAGES.index(f.stage)))


@torch.no_grad()
def record(reference: Reference, tokens: list[int], device: torch.device) -> Recording:
    """Run a reference as if it were an engine with one rank, in one step."""
    step = Step(tokens, list(range(len(tokens))))

    def answer(name: str, x: Tensor) -> Tensor:
        layer = reference.layers[name]
        x = x[-1:] if layer.kind == "head" else x
        done = reference.evaluator(name, device)(x.to(device), None)
        rows = torch.arange(done.output.shape[1])
        stages = tuple(map(kept, done.stages))
        call = Call(kept(x), Shard(x.shape[1]), kept(done.output), rows, stages, done.quantized)
        if done.quantized_output:
            call.reduced, call.output_codes = call.output, done.quantized_output.codes
        if done.quantized_output or layer.kind == "embedding":
            call.result = kept(done.result)
        step.calls[name] = call
        return done.result.expand(len(tokens), -1)

    step.logits = Skeleton(reference).logits(tokens, answer)[-1:]
    return Recording([step])
