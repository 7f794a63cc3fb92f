"""`brevitas_vllm.verify`: proves by lockstep that a real engine computes what a checkpoint says.

Not named verify.py, as importing that module would hide the function of the same name.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .engine import Engines
from .errors import RefusedError
from .format.reader import Checkpoint
from .format.schema import dtype_name
from .lockstep.compare import lockstep
from .lockstep.findings import Finding
from .lockstep.job import Job, random_prompts
from .lockstep.rebuild import rebuild
from .lockstep.recording import Recording
from .lockstep.reference import Reference

_SHOWN_FAILURES = 5


@dataclass(frozen=True)
class Outcome:
    setting: str
    findings: Sequence[Finding]
    recordings: Sequence[Recording]


class Report:
    """What `verify` found. It is true if it `passed`, and prints as a summary."""

    def __init__(self, outcome: Outcome) -> None:
        self._setting, self._findings = outcome.setting, outcome.findings
        self._kernels = Counter(outcome.recordings[0].kernels.values())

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
        lines = [self._setting, f"Kernels: {kernels}"]
        total = len(self._findings)
        if failures := self.failures:
            lines.append(f"FAILED: {len(failures)} of {total} comparisons. The first ones:")
            lines += [f"  {failure}" for failure in failures[:_SHOWN_FAILURES]]
        else:
            closest = max(self._findings, key=lambda finding: finding.distance.share)
            lines += [f"Closest to its bound: {closest}", f"PASSED: all {total} comparisons."]
        return "\n".join(lines)


def run_lockstep(
    engines: Engines,
    folder: Path,
    reference: Reference,
    *,
    tp: int,
    seed: int = 0,
    engine_args: Mapping[str, Any] | None = None,
) -> Outcome:
    """Serve `folder` in the reference's dtype, record it, and compare."""
    model: Any = reference.model
    prompts = random_prompts(model.config.get_text_config().vocab_size, seed)
    dtype = dtype_name(model.dtype)
    result = engines.run(Job(str(folder), dtype, tp, prompts, engine_args=engine_args or {}))
    if not result.recordings:
        raise RefusedError("Lockstep cannot record a compiled engine. Leave enforce_eager on.")
    recordings = [Recording.from_bytes(data) for data in result.recordings]
    # The last token of each answer was never fed to the model.
    sequences = [p + answer[:-1] for p, answer in zip(prompts, result.generated, strict=True)]
    device = torch.device(engines.platform.device)
    findings = lockstep(reference, recordings, sequences, model.dtype, device)
    setting = f"Engine: {engines.platform}; TP {tp}, {dtype}\nReference: {reference.description}"
    return Outcome(setting, findings, recordings)


def verify(path: str | os.PathLike[str], reference: Any = None, tp: int = 1) -> Report:
    """Serve the checkpoint in `path` on vLLM with `tp` ranks, and compare it layer by layer.

    `reference` is the live Brevitas model. Without it, one is rebuilt from the checkpoint, which
    needs no Brevitas. A checkpoint that cannot be served raises `RefusedError`.
    """
    if tp < 1:
        raise RefusedError(f"The TP size is {tp}; it must be 1 or more.")
    checkpoint = Checkpoint(Path(path).absolute())
    if reference is None:
        oracle = rebuild(checkpoint)
    else:
        from .capture.reference import live_reference

        oracle = live_reference(reference, checkpoint)
    with Engines() as engines:
        return Report(run_lockstep(engines, checkpoint.folder, oracle, tp=tp))
