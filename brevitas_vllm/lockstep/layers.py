"""Replays each recorded call of a quantized layer, whole, through the reference's layer."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..numerics.bounds import Distance, output_bound
from ..numerics.linear import Evaluation
from ..numerics.specs import Scheme
from ..numerics.tensors import Quantized, mismatches
from .findings import Finding
from .recording import Call
from .reference import Evaluate


def count_differences(actual: Quantized | None, whole: Quantized | None) -> dict[str, int]:
    """How many codes, scales and zero-points of a shard differ from those of the whole row."""
    if actual is None or whole is None:
        return {} if actual is whole else {"quantizers that are missing": 1}
    groups = actual.shard.groups(whole.group_size)
    pairs = {
        "codes": (actual.codes, whole.codes, actual.shard.columns),
        "scales": (actual.scale, whole.scale, groups),
        "zero-points": (actual.zero_point, whole.zero_point, groups),
    }
    counts = {}
    for what, (ours, theirs, part) in pairs.items():
        if ours is None and theirs is None:
            continue
        comparable = ours is not None and theirs is not None and ours.shape == theirs[:, part].shape
        counts[f"{what} that differ"] = (
            mismatches(ours.cpu(), theirs[:, part].cpu())  # type: ignore[union-attr,index]
            if comparable
            else actual.codes.numel()
        )
    return counts


def _replicas(calls: Mapping[int, Call]) -> list[dict[int, Call]]:
    """Sets of ranks whose calls add up to whole sums: all in a row-parallel layer, else each."""
    if next(iter(calls.values())).shard.ranks > 1:
        return [dict(calls)]
    return [{rank: call} for rank, call in calls.items()]


def _summed(calls: Mapping[int, Call], bias: Tensor | None) -> Tensor:
    first = next(iter(calls.values()))
    total = torch.stack([call.output.double() for call in calls.values()]).sum(0)
    return total + bias.cpu()[first.rows] if first.bias_deferred and bias is not None else total


def judge_calls(
    name: str,
    scheme: Scheme,
    step: int,
    calls: Mapping[int, Call],
    evaluate: Evaluate,
    device: torch.device,
) -> Iterator[Finding]:
    """Compare the codes and the output of one layer in one step, given each rank's call."""
    seen: Tensor | None = None
    expected: Evaluation
    for replica in _replicas(calls):
        x = torch.cat([call.x for call in replica.values()], dim=1)
        if seen is None or not torch.equal(seen, x):
            seen, expected = x, evaluate(x.to(device))
            bound = output_bound(expected.x, expected.weight, expected.bias, scheme, len(replica))
        for rank, call in replica.items():
            for measure, count in count_differences(call.quantized, expected.quantized).items():
                yield Finding(name, "codes", measure, step, (rank,), Distance(count, 0))
        rows = next(iter(replica.values())).rows
        distances = bound.judge(_summed(replica, expected.bias), expected.output, rows)
        for measure, distance in distances.items():
            yield Finding(name, "output", measure, step, tuple(replica), distance)
