"""What the report keeps of one engine's comparisons."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from brevitas_vllm.lockstep.findings import Finding
from brevitas_vllm.reports.schema import EngineSummary, Point
from brevitas_vllm.verification.run import LockstepRun


def _closest(findings: Iterable[Finding], key: Callable[[Finding], str]) -> dict[str, Finding]:
    found: dict[str, Finding] = {}
    for finding in findings:
        if finding.distance.share > found.setdefault(key(finding), finding).distance.share:
            found[key(finding)] = finding
    return found


def _stage(finding: Finding) -> str:
    if finding.kind in ("attention", "experts", "logits"):
        return finding.kind
    return f"output, {finding.measure}" if finding.stage == "output" else finding.stage


def describe(outcome: LockstepRun, handlers: Mapping[str, Iterable[str]]) -> EngineSummary:
    """`handlers` has each layer's handler types. It is empty without a live Brevitas model."""
    layers = outcome.reference.layers
    kernels: dict[str, set[str]] = defaultdict(set)
    for step in (step for recording in outcome.run.recordings for step in recording.steps):
        for name in step.calls.keys() & layers.keys():
            kernels[str(layers[name].scheme)].update(getattr(step.calls[name], "kernels", ()))
    by_layer = _closest(outcome.findings, lambda finding: finding.site)
    shares: dict[str, float] = {}
    for name, finding in by_layer.items():
        for handler in handlers.get(name, ()):
            shares[handler] = max(finding.distance.share, shares.get(handler, 0.0))
    return EngineSummary(
        kernels={scheme: sorted(names) for scheme, names in sorted(kernels.items()) if names},
        profile=[
            Point(layer=name, stage=_stage(f), share=f.distance.share, **vars(f.distance))
            for name, f in by_layer.items()
        ],
        stages={key: f.distance.share for key, f in _closest(outcome.findings, _stage).items()},
        handlers=shares,
    )
