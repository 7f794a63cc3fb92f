"""Lockstep: the whole comparison of an engine's recordings with a reference."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..models.names import block_of, expert_of, in_tower
from ..numerics.bounds import Distance, sum_in_float32
from ..numerics.sharding import Shard
from .findings import LOGITS, STAGES, Finding, router_of
from .float_model import FloatModel
from .layers import judge_calls
from .recording import Call, Recording, Route, Step, kept
from .reference import Reference
from .replay import Replay
from .requests import Request
from .stretches import judge_stretches
from .timeline import TimelineError, trace


def _wrong_calls(names: Sequence[str], ranks: Sequence[Step]) -> Iterator[tuple[str, str]]:
    """Every layer must run in a step, but an expert on just the tokens that chose it."""
    routes: dict[int, Route] = {}
    for block, route in (item for step in ranks for item in step.routes.items()):
        if not torch.equal(routes.setdefault(block, route).experts, route.experts):
            yield router_of(block), "ranks that chose other experts"
    for name in names:
        sizes = {len(step.calls[name].x) for step in ranks if name in step.calls}
        expert = expert_of(name)
        if expert is None or block_of(name) not in routes:
            if not sizes or expert is not None:
                yield name, "calls missing"
        elif sizes != {int(routes[block_of(name)].tokens_of(expert).sum())} - {0}:
            yield name, "calls on other tokens than were routed to it"
    if all(step.logits is None for step in ranks):
        yield LOGITS, "calls missing"


def _gaps(names: Sequence[str], recordings: Sequence[Recording]) -> Iterator[Finding]:
    """What no rank recorded. Without this, an engine that recorded nothing would pass."""
    everyone = tuple(range(len(recordings)))
    # A vision tower runs once for an image, and an absorbed layer only in prefill.
    sometimes = {*filter(in_tower, names), *(name for r in recordings for name in r.absorbed)}
    always = [name for name in names if name not in sometimes]
    for number, ranks in enumerate(zip(*(r.steps for r in recordings), strict=True)):
        for name, measure in _wrong_calls(always, ranks):
            yield Finding(name, "call", measure, number, everyone, Distance(1, 0))
        sometimes -= {name for step in ranks for name in step.calls}
    for name in sorted(sometimes):
        yield Finding(name, "call", "calls missing", 0, everyone, Distance(1, 0))


@torch.no_grad()
def lockstep(
    reference: Reference,
    recordings: Sequence[Recording],
    requests: Sequence[Request],
    dtype: torch.dtype,
    device: torch.device,
) -> list[Finding]:
    """Every comparison, in the model's order, so that the first failure is the cause.

    `requests` have all the tokens that were fed to the model. `device` is the engine's.
    """
    sum_in_float32()
    try:
        timeline = trace(recordings[0].steps, requests)
    except TimelineError as error:
        return [Finding("tokens", "call", str(error), error.step, (0,), Distance(1, 0))]
    if gaps := list(_gaps(list(reference.layers), recordings)):
        return gaps

    calls: dict[str, dict[int, dict[int, Call]]] = defaultdict(lambda: defaultdict(dict))
    sampled = {name for recording in recordings for name in recording.absorbed}
    for rank, recording in enumerate(recordings):
        for number, step in enumerate(recording.steps):
            for name, call in step.calls.items():
                calls[name][number][rank] = call
                sampled |= {name} if call.bias_deferred else set()

    found: dict[str, list[Finding]] = defaultdict(list)
    samples = {}
    for name in calls.keys() & reference.layers.keys():
        layer, evaluate = reference.layers[name], reference.evaluator(name, device)
        for number, ranks in sorted(calls[name].items()):
            found[name] += judge_calls(layer, number, ranks, evaluate, device)
        if name in sampled:
            samples[name] = evaluate(
                torch.ones(1, layer.in_features, dtype=dtype, device=device), None
            )

    replay = Replay(reference.layers, recordings, timeline, samples)
    ordered = [b + found.pop(name, []) for name, b in judge_stretches(reference, replay, dtype)]
    unused = [Finding(name, "call", "calls too many", 0, (0,), Distance(1, 0)) for name in found]
    return unused + [f for own in ordered for f in sorted(own, key=lambda f: STAGES.index(f.stage))]


@torch.no_grad()
def record(reference: Reference, request: Request, device: torch.device) -> Recording:
    """Run a reference as if it were an engine with one rank, in one step."""
    step = Step(request.tokens, list(range(len(request.tokens))))

    def answer(name: str, x: Tensor) -> Tensor:
        layer, tokens = reference.layers[name], len(x)
        x = x[-1:] if layer.kind == "head" else x
        done = reference.evaluator(name, device)(x.to(device), None)
        rows = torch.arange(done.output.shape[1])
        stages = tuple(map(kept, done.transformed))
        call = Call(kept(x), Shard(x.shape[1]), kept(done.output), rows, stages, done.quantized)
        if done.quantized_output:
            call.reduced, call.output_codes = call.output, done.quantized_output.codes
        if done.quantized_output or layer.kind == "embedding":
            call.result = kept(done.result)
        step.calls[name] = call
        return done.result.expand(tokens, -1)

    step.logits = FloatModel(reference).logits(request, answer, step.routes.setdefault)[-1:]
    return Recording([step])
