"""Checks what lies between quantized layers: norms, attention, routing, residuals, collectives.

The reference runs each request with the engine's outputs in place of its own layers'. So errors
cannot build up, and a bad input names the stretch just before it.
"""

from collections.abc import Iterator

import torch

from ..numerics.bounds import SAME_IN_FLOAT64, compare_relative, segment_bound
from .findings import LOGITS, Finding, router_of
from .float_model import FloatModel
from .reference import Reference
from .replay import Replay
from .routing import judge_route


def first_float_difference(a: Reference, b: Reference, replay: Replay) -> str | None:
    """Where the float parts of two models of one class first differ.

    Both run the same code in float64, so they are held far closer than an engine can be.
    """
    ours, theirs = (replay.run(FloatModel(r, float64=True), torch.float64) for r in (a, b))
    for name, expected in theirs.items():
        if not compare_relative(ours[name].double(), expected, SAME_IN_FLOAT64).ok:
            return name
    # A few tokens say little about far positions, so the frequencies are compared themselves.
    buffers = dict(a.model.named_buffers())
    for name, buffer in (dict(b.model.named_buffers()) | dict(b.buffers)).items():
        if name in buffers and not torch.equal(buffers[name].to(buffer), buffer):
            return name
    return None


def judge_stretches(
    reference: Reference, replay: Replay, dtype: torch.dtype
) -> Iterator[tuple[str, list[Finding]]]:
    """Each layer with its findings, in the order in which the reference calls them."""
    served = replay.run(FloatModel(reference), dtype)
    skeleton = FloatModel(reference, float64=True)
    blocks = {router_of(block): block for block in skeleton.expert_blocks}
    for name, expected in replay.run(skeleton, torch.float64).items():
        exact = not expected.is_floating_point()
        bound = 0.0 if exact else segment_bound(served[name].to(dtype), expected)
        findings = []
        for number, ranks in enumerate(() if name in replay.absorbed else replay.steps):
            rows = expected[replay.places(name, number)]
            for rank, step in enumerate(ranks):
                where = number, (rank,)
                if call := step.calls.get(name):
                    x = call.x.double() if exact else call.x
                    distance = compare_relative(x, rows, bound, call.shard.columns)
                    findings.append(Finding(name, "input", "relative", *where, distance))
                elif route := step.routes.get(blocks.get(name, -1)):
                    distance = compare_relative(route.x, rows, bound)
                    findings.append(Finding(name, "input", "relative", *where, distance))
                    for measure, distance in judge_route(skeleton, blocks[name], route).items():
                        findings.append(Finding(name, "routing", measure, *where, distance))
                elif name == LOGITS and step.logits is not None:
                    distance = compare_relative(step.logits, rows, bound)
                    findings.append(Finding(name, "output", "relative", *where, distance))
        yield name, findings
