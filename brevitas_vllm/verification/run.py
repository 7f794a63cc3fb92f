"""Runs one engine on a checkpoint, and compares its recordings with a reference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ..checkpoint.dtypes import dtype_name
from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.reader import Checkpoint
from ..engines.job import FloatLayer, Job
from ..engines.pool import Engines
from ..lockstep.compare import lockstep
from ..lockstep.engine_run import EngineRun
from ..lockstep.findings import Finding
from ..lockstep.float_reference import float_reference, only_layers_reached
from ..lockstep.images import with_image
from ..lockstep.reference import Reference, rebuilt_reference
from ..lockstep.requests import random_requests, reserved_tokens
from ..lockstep.serialization import from_bytes
from ..lockstep.sites.router import RouterCall
from ..models.names import expert_of

# A relative bound above this is worth a note, because it would let a gross fault pass.
_LOOSE = 0.5


@dataclass(frozen=True)
class LockstepRun:
    setting: str  # the engine and the reference, in words
    reference: Reference
    run: EngineRun
    findings: Sequence[Finding]

    @property
    def uncompared(self) -> list[str]:
        """The reference's layers that have no finding."""
        compared = {finding.site for finding in self.findings}
        return [name for name in self.reference.layers if name not in compared]

    def _weak_spots(self) -> Iterator[str]:
        routers = set(self.run.sites_with(RouterCall)) - {finding.site for finding in self.findings}
        if routers:
            yield (
                f"The routing of {len(routers)} blocks could not be compared. Where rounding flips "
                "a token's experts, a sound engine may fail; a float32 checkpoint avoids that."
            )
        relative = (finding for finding in self.findings if finding.measure == "relative")
        loosest = max(relative, key=lambda finding: finding.distance.bound, default=None)
        if loosest and loosest.distance.bound > _LOOSE:
            yield (
                f"At {loosest.site}, the reference's own rounding is so large that an error of "
                f"{loosest.distance.bound:.0%} would pass. A float32 checkpoint has tighter bounds."
            )

    def notes(self) -> Iterator[str]:
        """What a pass does not cover."""
        reference, uncompared = self.reference, self.uncompared
        if caveat := reference.architecture.caveat:
            yield caveat
        had_image = any(request.image for request in self.run.requests.values())
        if hasattr(reference.model.config, "vision_config") and not had_image:
            yield "Only text was compared, no image."
        if any(finding.stage == "call" for finding in self.findings):
            return
        yield from self._weak_spots()
        if not uncompared:
            return
        if reference.quantized:
            experts = sum(expert_of(name) is not None for name in reference.layers)
            idle = len(uncompared)
            yield f"No token chose {idle} of the {experts} expert layers; they are unchecked."
        else:
            yield (
                f"The engine did not show {len(uncompared)} of the {len(reference.layers)} layers, "
                f"such as {uncompared[0]}. They were compared only as part of a longer segment."
            )


def default_reference(checkpoint: Checkpoint | FloatCheckpoint) -> Reference:
    """The reference that a checkpoint gives by itself, without a live model."""
    if isinstance(checkpoint, FloatCheckpoint):
        return float_reference(checkpoint.load_model())
    return rebuilt_reference(checkpoint)


def _float_layers(reference: Reference) -> list[FloatLayer]:
    modules = {} if reference.quantized else reference.modules
    return [
        FloatLayer(reference.layers[ref.name], type(reference.model.get_submodule(path)) is Conv1D)
        for path, ref in modules.items()
    ]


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
    model, dtype = reference.model, dtype_name(reference.model.dtype)
    *prompts, longest = random_requests(model.config, seed)
    prompts.append(with_image(longest, folder, reference.architecture, seed))
    if not reference.quantized:
        reference = only_layers_reached(reference, prompts[-1])
    job = Job(
        str(folder),
        dtype,
        tp,
        prompts,
        engine_args=engine_args or {},
        environment=environment or {},
        banned_tokens=reserved_tokens(model.config),
        float_layers=_float_layers(reference),
    )
    result = engines.run(job)
    # The last token of each answer was never fed to the model.
    requests = {
        request_id: replace(prompt, tokens=prompt.tokens + answer[:-1])
        for request_id, prompt, answer in zip(
            result.request_ids, prompts, result.generated, strict=True
        )
    }
    run = EngineRun(list(map(from_bytes, result.recordings)), requests)
    findings = lockstep(
        reference, run, model.dtype, torch.device(device or engines.platform.device)
    )
    setting = f"Engine: {engines.platform}; TP {tp}, {dtype}\nReference: {reference.description}"
    return LockstepRun(setting, reference, run, findings)
