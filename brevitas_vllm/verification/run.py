"""Runs the workloads on a checkpoint, and compares the engine's recordings with a reference."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..checkpoint.dtypes import dtype_name
from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.kv_cache import FP8_NAMES
from ..checkpoint.method_checkpoint import MethodCheckpoint
from ..checkpoint.reader import Checkpoint
from ..engines.front_end import check_front_end
from ..engines.job import Job
from ..engines.pool import Engines
from ..lockstep.compare import find_sites, lockstep
from ..lockstep.findings import Finding
from ..lockstep.invariance import compare_variants, describe_determinism
from ..lockstep.recordings.engine_run import EngineRun
from ..lockstep.recordings.images import with_image
from ..lockstep.recordings.requests import Request, random_requests
from ..lockstep.recordings.sampling import RowSampling
from ..lockstep.references.float_model import float_reference, only_layers_reached, with_float_head
from ..lockstep.references.long_rope import with_long_rope
from ..lockstep.references.method_model import method_reference
from ..lockstep.references.reference import Reference, rebuilt_reference
from ..lockstep.sites import SITE_KINDS, UNRECORDED_SITE_KINDS
from ..lockstep.workloads import INVARIANT, LONGEST, WORKLOADS
from ..lockstep.workloads.base import Coverage, EngineFacts
from ..lockstep.workloads.limits import Reached
from ..models.departures import open_departures
from ..models.experts import expert_blocks
from ..numerics.invariance import VARIABLE
from ..numerics.specs import Scheme
from ..utils.memory import releasing_memory
from .blocks import renumbered
from .diagnosis import with_failure_file
from .outcome import UNRECORDED, LockstepRun
from .preflight import preflight
from .setup import Setup, jobs
from .sizes import affordable_scale, check_room_for, is_large, row_sampling


def default_reference(
    checkpoint: Checkpoint | FloatCheckpoint,
    dtype: torch.dtype | None = None,
    whole: Checkpoint | FloatCheckpoint | None = None,
    accept: Collection[str] = (),
    kv_cache_dtype: str = "auto",
) -> Reference:
    """The reference that a checkpoint gives by itself, without a live model.

    `whole` is the one that it was cut from, whose witnesses have been checked.
    """
    if isinstance(checkpoint, MethodCheckpoint):
        fp8_cache = (
            checkpoint.fp8_cache if kv_cache_dtype == "auto" else kv_cache_dtype in FP8_NAMES
        )
        reference = method_reference(checkpoint, dtype, accept, fp8_cache=fp8_cache)
    elif isinstance(checkpoint, FloatCheckpoint):
        reference = float_reference(checkpoint.load_model(dtype))
    else:
        whole = whole if isinstance(whole, Checkpoint) else None
        reference = rebuilt_reference(checkpoint, dtype=dtype, whole=whole)
    return replace(reference, accepted=accept)


def _why_only_in_lockstep(reference: Reference) -> str | None:
    """A last bit can flip a code or a choice of experts, and final logits then say nothing."""
    if any(expert_blocks(reference.model)):
        return "rounding can flip a token's experts"
    layers = reference.layers.values()
    has_codes = reference.attention or reference.has_method_codes
    if has_codes or any(each.scheme != Scheme(each.scheme.weight) for each in layers):
        return "the checkpoint quantizes or transforms activations"
    return None


class _Comparer:
    """Collects the findings and the coverage of each job's workloads."""

    def __init__(self, engines: Engines, reference: Reference, setup: Setup) -> None:
        self._engines, self.reference, self._setup = engines, reference, setup
        self._device = torch.device(setup.device or engines.platform.device)
        self.findings: list[Finding] = []
        self.runs: dict[str, EngineRun] = {}
        self.coverage: dict[str, Coverage] = {}
        self.variants: list[Finding] = []  # These fail only under batch invariance.
        self._saved: set[tuple[str, str]] = set()

    def _with_file(self, finding: Finding, facts: EngineFacts) -> Finding:
        """The first failure is the cause. One that an earlier workload had gets no second file."""
        setup = self._setup
        if not setup.failures or (finding.place, finding.stage) in self._saved:
            return replace(finding, failed_op=None)
        self._saved.add((finding.place, finding.stage))
        settings = {"dtype": dtype_name(self.reference.model.dtype), "block_size": facts.block_size}
        settings |= {"tp": setup.tp, "seed": setup.seed, "blocks": list(setup.blocks)}
        settings |= {"adapters": len(self.reference.adapters), "positions": facts.positions}
        settings["batch_invariant"] = facts.batch_invariant
        settings["accept"] = sorted(self.reference.accepted)
        # The file has the user's block numbers, and the finding keeps those of the engine.
        saved = with_failure_file(renumbered(finding, setup.blocks), settings, setup.failures)
        return replace(saved, site=finding.site)

    def _with_departure_named(
        self, findings: list[Finding], compare: Callable[[Reference], list[Finding]]
    ) -> list[Finding]:
        """If the model's first failure is a departure of vLLM's, the reference now follows that."""
        reference, first = self.reference, next((x for x in findings if not x.ok), None)
        if first is None or first.is_departure:
            return findings
        for name in open_departures(reference.model, reference.accepted):
            following = replace(reference, accepted={*reference.accepted, name})
            others = compare(following)
            if all(each.ok for each in others if each.place == first.place):
                self.reference = following
                return [*others, first.as_departure(name, first.distance)]
        return findings

    def _compare(self, run: EngineRun, facts: EngineFacts, *, only_logits: bool = False) -> None:
        def track(work: Sequence[Any], what: str) -> Iterable[Any]:
            items = releasing_memory(work, seconds_between=0.25) if run.sampling else work
            for done, item in enumerate(items):
                self._engines.progress(f"Comparing {run.workload}: {what}, {done} of {len(work)}")
                yield item

        self.reference = with_long_rope(self.reference, facts.max_model_len)
        compare = partial(
            lockstep, run=run, device=self._device, only_logits=only_logits, track=track
        )
        findings = self._with_departure_named(compare(self.reference), compare)
        if run.workload == INVARIANT and not any(x.stage == "call" for x in findings):
            kinds = UNRECORDED_SITE_KINDS if only_logits else SITE_KINDS
            sites = find_sites(self.reference, run, self._device, kinds)
            found = [replace(x, unrecorded=only_logits) for x in compare_variants(sites, findings)]
            self.variants += found
            findings += found if facts.batch_invariant else []
        first = next((x for x in findings if not (x.ok or x.is_departure)), None)
        self.findings += [self._with_file(x, facts) if x is first else x for x in findings]

    def _add_run(self, run: EngineRun, facts: EngineFacts) -> None:
        self._compare(run, facts)
        self.coverage[run.workload] = WORKLOADS[run.workload].coverage(run, facts)
        # A large model's files go now, before the next workload writes its own.
        self.runs[run.workload] = run.without_values() if run.sampling else run
        if run.sampling:
            run.discard_files()

    def add(self, job: Job) -> EngineFacts:
        result = self._engines.run(job, self._add_run)
        self.coverage |= {name: Coverage(False, why) for name, why in result.left_out.items()}
        return result.facts

    def add_unrecorded(self, job: Job) -> None:
        """Recording keeps values in memory that a compiler would fuse away, and can hide its fault.

        So the same engine runs again with nothing in its graphs, and its logits are compared.
        """
        if why := _why_only_in_lockstep(self.reference):
            self.coverage[UNRECORDED] = Coverage(False, why)
            return
        # The reference then computes every layer on every token, so a large one runs just a few.
        # It also attends for every query, which the longest request has too many of.
        first, *others = job.workloads
        names = [n for n in others if n == INVARIANT or not (job.sampling or n == LONGEST)]
        workloads = {n: job.workloads[n] for n in (first, *names) if n != LONGEST}
        again = replace(job, workloads=workloads, only_logits=True, sampling=None)
        result = self._engines.run(again, partial(self._compare, only_logits=True))
        names = [name for name in workloads if name not in result.left_out]
        summary = f"the logits of {', '.join(names)}, from the compiled engine without the recorder"
        self.coverage[UNRECORDED] = Coverage(bool(names), summary)


def short_requests(reference: Reference, setup: Setup) -> list[Request]:
    *others, longest = random_requests(reference.model.config, setup.seed)
    return [*others, with_image(longest, setup.folder, reference.architecture, setup.seed)]


def as_compared(
    reference: Reference, request: Request, seed: int
) -> tuple[Reference, RowSampling | None]:
    """The reference with just the layers that are sites, and which of their rows are kept."""
    if not reference.quantized:
        reference = only_layers_reached(reference, request)
    if not is_large(reference):
        return reference, None
    reference = with_float_head(reference)
    return reference, row_sampling(reference, seed)


def run_lockstep(engines: Engines, reference: Reference, setup: Setup) -> LockstepRun:
    """Serve the checkpoint in the reference's dtype, record each workload, and compare."""
    short = short_requests(reference, setup)
    reference, sampling = as_compared(reference, short[-1], setup.seed)
    length = setup.engine_args.get("max_model_len")
    device = torch.device(engines.platform.device)
    scale = affordable_scale(reference, sampling, device, setup.positions)
    length = length if type(length) is int and length > 0 else None
    check_room_for(reference, sampling, setup.workloads, length, scale)
    comparer = _Comparer(engines, reference, setup)
    first, *others = jobs(setup, reference, short, sampling, scale)
    facts = comparer.add(first)
    for job in others:
        comparer.add(job)
    if facts.compiled:
        comparer.add_unrecorded(first)
    dtype = dtype_name(reference.model.dtype)
    engine = f"{engines.platform}; TP {setup.tp}, {dtype}, {facts.execution}"
    if engines.platform.device == "cuda" and dtype == "float32":
        engine += ", and Triton's TF32 turned off"
    coverage = {n: comparer.coverage[n] for n in (*WORKLOADS, UNRECORDED) if n in comparer.coverage}
    # Speculation may have run on an engine of its own, whose limits are not the user's.
    runs = [run for name, run in comparer.runs.items() if name in first.workloads]
    about = {"Limits reached": Reached.by(runs).describe(facts)}
    if comparer.variants and coverage[INVARIANT].reached:
        variants = [renumbered(each, setup.blocks) for each in comparer.variants]
        name = "Determinism" + f", under {VARIABLE}=1" * facts.batch_invariant
        about[name] = describe_determinism(variants, max(comparer.runs[INVARIANT].step_sizes))
    outcome = LockstepRun(engine, comparer.reference, comparer.runs, coverage, comparer.findings)
    return replace(outcome, blocks=setup.blocks, about_engine=about)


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
