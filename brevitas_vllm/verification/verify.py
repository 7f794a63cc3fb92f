"""`brevitas_vllm.verify`: proves by lockstep that a real engine computes what a checkpoint says.

Not named verify.py, as importing that module would hide the function of the same name.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.dtypes import dtype_name
from ..checkpoint.reader import Checkpoint
from ..checkpoint.tp_sizes import check_tp
from ..engines.pool import Engines
from ..lockstep.compare import lockstep
from ..lockstep.findings import Finding
from ..lockstep.images import with_image
from ..lockstep.rebuild import rebuild
from ..lockstep.recording import Recording
from ..lockstep.reference import Reference
from ..lockstep.requests import Job, Request, random_requests, reserved_tokens
from ..models.names import expert_of

_SHOWN_FAILURES = 5


@dataclass(frozen=True)
class LockstepRun:
    setting: str
    findings: Sequence[Finding]
    recordings: Sequence[Recording]
    notes: Sequence[str] = ()


class Report:
    """What `verify` found. It is true if it `passed`, and prints as a summary."""

    def __init__(self, outcome: LockstepRun) -> None:
        self._setting, self._findings, self._notes = (
            outcome.setting,
            outcome.findings,
            outcome.notes,
        )
        kernels = {
            name: k for recording in outcome.recordings for name, k in recording.kernels.items()
        }
        self._kernels = Counter(kernels.values())

    @property
    def failures(self) -> list[str]:
        """One line for each failed comparison, in the model's order: the first is the cause."""
        return [str(finding) for finding in self._findings if not finding.ok]

    @property
    def passed(self) -> bool:
        return bool(self._findings) and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<Report: {len(self.failures)} of {len(self._findings)} comparisons failed>"

    def __str__(self) -> str:
        kernels = ", ".join(f"{name} ({count} layers)" for name, count in self._kernels.items())
        lines = [self._setting, f"Kernels: {kernels}", *(f"Note: {n}" for n in self._notes)]
        total = len(self._findings)
        if failures := self.failures:
            lines.append(f"FAILED: {len(failures)} of {total} comparisons. The first ones:")
            lines += [f"  {failure}" for failure in failures[:_SHOWN_FAILURES]]
        else:
            closest = max(self._findings, key=lambda finding: finding.distance.share)
            lines += [f"Closest to its bound: {closest}", f"PASSED: all {total} comparisons."]
        return "\n".join(lines)


def _notes(
    reference: Reference, requests: Sequence[Request], recordings: Sequence[Recording]
) -> Iterator[str]:
    """What a pass does not say."""
    if caveat := reference.architecture.caveat:
        yield caveat
    if hasattr(reference.model.config, "vision_config") and not any(r.image for r in requests):
        yield "Only text was compared, no image."
    called = {name for r in recordings for step in r.steps for name in step.calls}
    experts = [name for name in reference.layers if expert_of(name) is not None]
    if idle := sum(name not in called for name in experts):
        yield f"No token chose {idle} of the {len(experts)} expert layers; they are unchecked."


def run_lockstep(
    engines: Engines,
    folder: Path,
    reference: Reference,
    *,
    tp: int,
    seed: int = 0,
    engine_args: Mapping[str, Any] | None = None,
    environment: Mapping[str, str] | None = None,
    device: str | None = None,
) -> LockstepRun:
    """Serve `folder` in the reference's dtype, record it, and compare.

    The reference's layers run on `device`, which by default is the engine's.
    """
    model: Any = reference.model
    *requests, longest = random_requests(model.config, seed)
    requests.append(with_image(longest, folder, reference.architecture, seed))
    dtype = dtype_name(model.dtype)
    job = Job(str(folder), dtype, tp, requests, banned_tokens=reserved_tokens(model.config))
    result = engines.run(replace(job, engine_args=engine_args or {}, environment=environment or {}))
    recordings = [Recording.from_bytes(data) for data in result.recordings]
    # The last token of each answer was never fed to the model.
    pairs = zip(requests, result.generated, strict=True)
    requests = [replace(request, tokens=request.tokens + answer[:-1]) for request, answer in pairs]
    where = torch.device(device or engines.platform.device)
    findings = lockstep(reference, recordings, requests, model.dtype, where)
    setting = f"Engine: {engines.platform}; TP {tp}, {dtype}\nReference: {reference.description}"
    return LockstepRun(setting, findings, recordings, list(_notes(reference, requests, recordings)))


def verify(path: str | os.PathLike[str], reference: Any = None, tp: int = 1) -> Report:
    """Serve the checkpoint in `path` on vLLM with `tp` ranks, and compare it layer by layer.

    `reference` is the live Brevitas model. Without it, one is rebuilt from the checkpoint, which
    needs no Brevitas. A checkpoint that cannot be served raises `RefusedError`.
    """
    checkpoint = Checkpoint(Path(path).absolute())
    check_tp(checkpoint, tp)
    if reference is None:
        oracle = rebuild(checkpoint)
    else:
        from ..exporting.live.quant_model import QuantModel
        from ..exporting.live.reference import live_reference

        oracle = live_reference(QuantModel(reference), checkpoint)
    with Engines() as engines:
        return Report(run_lockstep(engines, checkpoint.folder, oracle, tp=tp))
