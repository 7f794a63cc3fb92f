"""What the report keeps of one engine's comparisons."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import torch

from ..checkpoint.digests import file_digest, json_digest
from ..lockstep.findings import GAIN, POSITION_RANGES, SCALE, Finding
from ..lockstep.sensitivity import smallest_gains
from ..lockstep.sites.linear import LinearSite
from ..models.names import in_tower
from ..reports.schema import EngineSummary, OpResult, Point, WorkloadSummary
from ..utils.ordering import merge_orders
from .outcome import LockstepRun


def _closest(findings: Iterable[Finding], key: Callable[[Finding], str]) -> dict[str, Finding]:
    found: dict[str, Finding] = {}
    for finding in findings:
        if finding.distance.share > found.setdefault(key(finding), finding).distance.share:
            found[key(finding)] = finding
    return found


def _stage(finding: Finding) -> str:
    if finding.measure in (GAIN, SCALE):
        return "slope"
    if finding.stage != "input" and finding.kind != LinearSite.kind:
        return finding.kind
    return f"output, {finding.measure}" if finding.stage == "output" else finding.stage


def _by_position(findings: Iterable[Finding]) -> dict[int, float]:
    profiles = [finding.by_position for finding in findings if finding.by_position is not None]
    shares = torch.stack(profiles).amax(0).tolist() if profiles else []
    return {
        at: share for at, share in zip(POSITION_RANGES.tolist(), shares, strict=False) if share >= 0
    }


def _adapter_digest(folder: str) -> str:
    """peft's config and weights. A model card or a trainer's state beside them changes nothing."""
    return json_digest([file_digest(file) for file in sorted(Path(folder).glob("adapter_*.*"))])


def op_results(findings: Sequence[Finding]) -> list[OpResult]:
    recorded = [each for each in findings if not each.unrecorded]
    closest, gains = _closest(recorded, lambda each: each.place), smallest_gains(recorded)
    by_workload = groupby(recorded, lambda each: each.workload)
    order = merge_orders(dict.fromkeys(each.place for each in own) for _, own in by_workload)
    return [
        OpResult(
            place=place,
            measure=closest[place].measure,
            share=closest[place].distance.share,
            smallest_gain=gains.get(place),
            in_tower=in_tower(closest[place].site),
        )
        for place in order
    ]


def describe(outcome: LockstepRun, handlers: Mapping[str, Iterable[str]]) -> EngineSummary:
    """`handlers` has each layer's handler types. It is empty without a live Brevitas model."""
    layers = outcome.reference.layers
    kernels: dict[str, set[str]] = defaultdict(set)
    for step in outcome.steps:
        for name in step.calls.keys() & layers.keys():
            kernels[str(layers[name].scheme)].update(getattr(step.calls[name], "kernels", ()))
    by_layer = _closest(outcome.users_findings, lambda finding: finding.site)
    adapters = outcome.reference.adapters if outcome.identity else ()
    shares: dict[str, float] = {}
    for name, finding in by_layer.items():
        for handler in handlers.get(name, ()):
            shares[handler] = max(finding.distance.share, shares.get(handler, 0.0))
    return EngineSummary(
        kernels={scheme: sorted(names) for scheme, names in sorted(kernels.items()) if names},
        profile=[
            Point(layer=name, stage=_stage(f), error=d.error, bound=d.bound, share=d.share)
            for name, f in by_layer.items()
            for d in [f.distance]
        ],
        stages={key: f.distance.share for key, f in _closest(outcome.findings, _stage).items()},
        handlers=shares,
        positions=_by_position(outcome.findings),
        workloads={
            name: WorkloadSummary(reached=each.reached, summary=str(each))
            for name, each in outcome.coverage.items()
        },
        notes=[
            f"Engine: {outcome.engine}.",
            *(f"{name}: {text}" for name, text in outcome.variant_lines().items()),
            *outcome.notes(),
        ],
        checkpoint=outcome.identity or None,
        adapters=[_adapter_digest(each.request.folder) for each in adapters],
    )
