"""Runs the workloads on a checkpoint, and compares the engine's recordings with a reference."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..checkpoint.dtypes import dtype_name
from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.reader import Checkpoint
from ..engines.front_end import check_front_end
from ..engines.job import Job, JobResult
from ..engines.pool import Engines
from ..lockstep.compare import lockstep
from ..lockstep.engine_run import EngineRun
from ..lockstep.findings import Finding
from ..lockstep.float_reference import float_reference, only_layers_reached
from ..lockstep.images import with_image
from ..lockstep.long_rope import with_long_rope
from ..lockstep.reference import Reference, rebuilt_reference
from ..lockstep.requests import random_requests
from ..lockstep.workloads import WORKLOADS
from ..lockstep.workloads.base import Coverage
from ..models.experts import expert_blocks
from ..numerics.specs import Scheme
from ..utils.memory import release_freed_memory
from .diagnosis import diagnosed
from .outcome import UNRECORDED, LockstepRun
from .preflight import preflight
from .setup import Setup, jobs

# In a model with more weights than this, the costly comparisons check a sample of rows.
_LARGE_MODEL = 1 << 25


def default_reference(
    checkpoint: Checkpoint | FloatCheckpoint, dtype: torch.dtype | None = None
) -> Reference:
    """The reference that a checkpoint gives by itself, without a live model."""
    if isinstance(checkpoint, FloatCheckpoint):
        return float_reference(checkpoint.load_model(dtype))
    return rebuilt_reference(checkpoint, dtype=dtype)


def _why_only_in_lockstep(reference: Reference) -> str | None:
    """A last bit can flip a code or a choice of experts, and final logits then say nothing."""
    if any(expert_blocks(reference.model)):
        return "rounding can flip a token's experts"
    layers = reference.layers.values()
    if reference.attention or any(each.scheme != Scheme(each.scheme.weight) for each in layers):
        return "the checkpoint quantizes or transforms activations"
    return None


class _Comparer:
    """Collects the findings and the coverage of each job's workloads."""

    def __init__(self, engines: Engines, reference: Reference, setup: Setup) -> None:
        self._engines, self.reference, self._setup = engines, reference, setup
        self._device = torch.device(setup.device or engines.platform.device)
        is_large = sum(x.numel() for x in reference.model.parameters()) > _LARGE_MODEL
        self._sample_seed = setup.seed if is_large else None
        self.findings: list[Finding] = []
        self.runs: dict[str, EngineRun] = {}
        self.coverage: dict[str, Coverage] = {}

    def _lockstep(self, run: EngineRun, *, only_logits: bool = False) -> list[Finding]:
        def track(work: Sequence[Any], what: str) -> Iterable[Any]:
            for done, item in enumerate(work):
                self._engines.progress(f"Comparing {run.workload}: {what}, {done} of {len(work)}")
                yield item

        release_freed_memory()
        run = replace(run, sample_seed=self._sample_seed)
        return lockstep(self.reference, run, self._device, only_logits=only_logits, track=track)

    def _with_diagnosis(
        self, findings: list[Finding], job: Job, result: JobResult
    ) -> list[Finding]:
        """The first failure is the cause. One that an earlier workload had is looked into once."""
        known = {(each.site, each.stage) for each in self.findings if each.diagnosis}
        first, folder = next((each for each in findings if not each.ok), None), self._setup.failures
        if not (first and folder) or (first.site, first.stage) in known:
            return findings
        cause = diagnosed(self._engines, job, result, self.reference, first, folder)
        return [cause if each is first else each for each in findings]

    def add(self, job: Job) -> JobResult:
        result = self._engines.run(job)
        self.reference = with_long_rope(self.reference, result.facts.max_model_len)
        for name in job.workloads:
            if (run := result.runs.get(name)) is None:
                self.coverage[name] = Coverage(False, result.left_out[name])
                continue
            self.findings += self._with_diagnosis(self._lockstep(run), job, result)
            self.runs[name] = replace(run, sample_seed=self._sample_seed)
            self.coverage[name] = WORKLOADS[name].coverage(run, result.facts)
        return result

    def add_unrecorded(self, job: Job) -> None:
        """Recording keeps values in memory that a compiler would fuse away, and can hide its fault.

        So the same engine runs again with nothing in its graphs, and its logits are compared.
        """
        if why := _why_only_in_lockstep(self.reference):
            self.coverage[UNRECORDED] = Coverage(False, why)
            return
        runs = self._engines.run(replace(job, recorded="logits")).runs
        for name, run in runs.items():
            named = replace(run, workload=f"{name}, {UNRECORDED}")
            self.findings += self._lockstep(named, only_logits=True)
        summary = f"the logits of {', '.join(runs)}, from the compiled engine without the recorder"
        self.coverage[UNRECORDED] = Coverage(bool(runs), summary)


def run_lockstep(engines: Engines, reference: Reference, setup: Setup) -> LockstepRun:
    """Serve the checkpoint in the reference's dtype, record each workload, and compare."""
    *short, longest = random_requests(reference.model.config, setup.seed)
    short.append(with_image(longest, setup.folder, reference.architecture, setup.seed))
    if not reference.quantized:
        reference = only_layers_reached(reference, short[-1])
    comparer = _Comparer(engines, reference, setup)
    first, *others = jobs(setup, reference, short)
    facts = comparer.add(first).facts
    for job in others:
        comparer.add(job)
    if facts.compiled:
        comparer.add_unrecorded(first)
    dtype = dtype_name(reference.model.dtype)
    engine = f"{engines.platform}; TP {setup.tp}, {dtype}, {facts.execution}"
    if engines.platform.device == "cuda" and dtype == "float32":
        engine += ", and Triton's TF32 turned off"
    return LockstepRun(
        engine, comparer.reference, comparer.runs, comparer.coverage, comparer.findings
    )


def run_checkpoint(
    engines: Engines,
    reference: Reference,
    setup: Setup,
    checkpoint: Checkpoint | FloatCheckpoint,
    accept: Collection[str] = (),
) -> LockstepRun:
    """`run_lockstep` for a user's checkpoint. One that fails its preflight starts no engine."""
    dtype = dtype_name(reference.model.dtype)
    job = Job(str(setup.folder), dtype, setup.tp, {}, setup.engine_args, config=setup.config)
    checked = preflight(checkpoint, accept, engines.call(partial(check_front_end, job)))
    if checked.problems:
        coverage = dict.fromkeys(setup.workloads, Coverage(False, "no engine was started"))
        outcome = LockstepRun("none was started", reference, {}, coverage, [])
    else:
        outcome = run_lockstep(engines, reference, setup)
    return replace(outcome, identity=checkpoint.identity, preflight=checked)
