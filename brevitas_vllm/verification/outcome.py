"""What lockstep found on one checkpoint, and what that covers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..departures import DEPARTURES
from ..lockstep.compare import find_sites
from ..lockstep.findings import IN_OTHER_BATCH, RELATIVE, SUMS, Finding
from ..lockstep.recordings.engine_run import EngineRun
from ..lockstep.recordings.recording import Step
from ..lockstep.recordings.sampling import ROWS_PER_STEP
from ..lockstep.references.reference import Reference
from ..lockstep.sensitivity import Sensitivity
from ..lockstep.sites.router import RouterCall
from ..lockstep.workloads import WORKLOADS
from ..lockstep.workloads.base import Coverage
from ..models.names import expert_of, holds_state, in_tower
from .blocks import renumbered, with_users_numbers
from .preflight import Preflight
from .report import Report

# Among the workloads in a report, this stands for running them without the recorder.
UNRECORDED = "unrecorded"
# A relative bound above this is worth a note, because it would let a gross fault pass.
_LOOSE = 0.5


@dataclass(frozen=True)
class LockstepRun:
    engine: str  # in words
    reference: Reference
    runs: Mapping[str, EngineRun]  # by workload
    coverage: Mapping[str, Coverage]  # It also has the workloads that could not run.
    findings: Sequence[Finding]
    identity: str = ""  # of a user's checkpoint
    preflight: Preflight = field(default_factory=Preflight)
    blocks: Sequence[int] = ()  # as in `Setup`
    about_engine: Mapping[str, str] = field(default_factory=dict)  # lines for the verdict's start

    @property
    def problems(self) -> Sequence[str]:
        """These fail the verdict without any comparison, as an edited config does."""
        return self.preflight.problems

    @property
    def steps(self) -> Iterator[Step]:
        """Those of every workload and rank."""
        return (s for run in self.runs.values() for each in run.recordings for s in each.steps)

    def findings_of(self, name: str) -> list[Finding]:
        """`name` is a key of `coverage`."""
        if name == UNRECORDED:
            return [each for each in self.findings if each.unrecorded]
        return [each for each in self.findings if each.workload == name]

    def _named(self, site: str) -> str:
        return with_users_numbers(site, self.blocks)

    @cached_property
    def users_findings(self) -> list[Finding]:
        """With the blocks numbered as in the user's checkpoint."""
        return [renumbered(each, self.blocks) for each in self.findings]

    def _routers(self) -> set[str]:
        return {name for run in self.runs.values() for name in run.sites_with(RouterCall)}

    @cached_property
    def _shown_sites(self) -> list[str]:
        """Those that the engine showed in any workload, and that should run in every step."""
        names = (
            site.name
            for run in self.runs.values()
            for site in find_sites(self.reference, run, torch.device("cpu"))
            if site.runs_in_every_step and run.calls(site.name)
        )
        return list(dict.fromkeys(names))

    def lost_sites(self, workload: str) -> list[str]:
        """Sites that the engine showed at times, but not in every step of this workload."""
        if any(each.stage == "call" for each in self.findings_of(workload)):
            return []
        own = self.runs[workload]
        return [name for name in self._shown_sites if len(own.calls(name)) < len(own.steps)]

    @property
    def uncompared(self) -> list[str]:
        """The reference's layers that have no finding."""
        compared = {finding.site for finding in self.findings}
        return [name for name in self.reference.layers if name not in compared]

    def _weak_spots(self) -> Iterator[str]:
        routers = self._routers() - {finding.site for finding in self.findings}
        if routers:
            yield (
                f"The routing of {len(routers)} blocks could not be compared, so a fault in those "
                "routers may pass. If the engine hides its choice of experts, a sound one may also "
                "fail where rounding flips that choice; a float32 checkpoint avoids that."
            )
        relative = (finding for finding in self.findings if finding.measure == RELATIVE)
        loosest = max(relative, key=lambda finding: finding.distance.bound, default=None)
        if loosest and loosest.distance.bound > _LOOSE:
            yield (
                f"At {self._named(loosest.place)}, the reference's own rounding is so large that a "
                f"row may be {loosest.distance.bound:.0%} off. A float32 checkpoint has tighter "
                "bounds."
            )

    def notes(self) -> Iterator[str]:
        """What a pass does not cover."""
        yield from self.preflight.notes
        if self.problems:
            return
        reference, uncompared = self.reference, self.uncompared
        if caveat := reference.architecture.caveat:
            yield caveat
        if any(run.sampling for run in self.runs.values()):
            coarse = {f.site: f.kind for f in self.findings if f.measure in (SUMS, IN_OTHER_BATCH)}
            counts = ", ".join(f"{n} {kind}" for kind, n in Counter(coarse.values()).items())
            yield (
                f"To save disk, only {ROWS_PER_STEP} seeded rows of each step were compared at "
                "every op, and all rows at the logits and, in all but the longest requests, at "
                "attention. The other rows were checked "
                f"only for gross faults, and only at these ops: {counts or 'none'}."
            )
        if count := sum(holds_state(name) for name, _ in reference.model.named_modules()):
            yield (
                f"Each of the {count} recurrent scans was compared as one op with its convolution "
                "and its norm, and with its state computed anew from the first token."
            )
        if layers := reference.attention:
            calls = (call for step in self.steps for call in step.calls.items())
            keys = {name for name, call in calls if getattr(call, "cached_as_codes", False)}
            count = sum(f"{name}.key" in keys for name in layers)
            yield (
                f"The KV cache held FP8 codes in {count} of the {len(layers)} layers with "
                "quantized attention." + " The engine's log says why not." * (count < len(layers))
            )
        had_image = any(r.image for run in self.runs.values() for r in run.requests.values())
        if hasattr(reference.model.config, "vision_config") and not had_image:
            yield "Only text was compared, no image."
        if any(finding.stage == "call" for finding in self.findings):
            return
        yield from self._weak_spots()
        for workload in self.runs:
            if lost := self.lost_sites(workload):
                yield (
                    f"In the workload {workload}, {len(lost)} sites such as {self._named(lost[0])} "
                    "were missing from some steps. They were compared as part of the next op."
                )
        # Without an image, the note above already says that the tower is unchecked.
        uncompared = [name for name in uncompared if had_image or not in_tower(name)]
        if not (uncompared and self.runs):
            return
        if all(map(reference.is_quantized, uncompared)):
            experts = sum(expert_of(name) is not None for name in reference.layers)
            idle = len(uncompared)
            yield f"No token chose {idle} of the {experts} expert layers; they are unchecked."
        else:
            yield (
                f"The engine did not show {len(uncompared)} of the {len(reference.layers)} layers, "
                f"such as {self._named(uncompared[0])}. They were compared as part of the next op."
            )

    def _op_counts(self) -> Counter[str]:
        """An input that no op has computed is only wiring, and is not counted."""
        sites = {(f.site, f.kind) for f in self.findings if f.stage != "input"}
        between = {(f.site, f.op) for f in self.findings if f.op}
        kinds = dict.fromkeys(f.op or f.kind for f in self.findings)
        # An activation or an embedding may be compared both as a site and before the next one.
        counts = Counter(kind for _, kind in sites) | Counter(op for _, op in between)
        return Counter({kind: counts[kind] for kind in kinds if counts[kind]})

    def variant_lines(self) -> dict[str, str]:
        """The engine's rules for scales and its departures, as lines for the verdict's start."""
        rules: dict[str, set[str]] = defaultdict(set)
        departures: dict[str, dict[str, float]] = defaultdict(dict)
        for each in self.users_findings:
            rules[each.rule].add(each.site)
            for name, error in each.departures.items():
                departures[name][each.site] = max(error, departures[name].get(each.site, 0.0))
        found = "; ".join(f"{rule} ({len(sites)} sites)" for rule, sites in rules.items() if rule)
        if found and any(len(run.ranks) > 1 for run in self.runs.values()):
            found += ". Where ranks split an input, each finds the scales of its own columns"
        lines = {"Dynamic scales": found} if found else {}
        failed = {name for each in self.findings if each.is_departure for name in each.departures}
        for name, errors in departures.items():
            worst, row = max(errors, key=errors.__getitem__), DEPARTURES[name]
            state = "" if name in failed else ", accepted"
            lines[f"Departure {name}{state}"] = (
                f"vLLM {row.what}. Sites: {len(errors)}, with an error of up to "
                f"{errors[worst]:.2%}, at {worst}."
                + f" To avoid it, {row.avoid}."
                * bool(row.avoid)
            )
        return lines

    def report(self, notes: Sequence[str] = ()) -> Report:
        """It holds neither the model nor the recordings."""
        ranks = (rank for run in self.runs.values() for rank in run.recordings)
        counts = Counter({name: k for rank in ranks for name, k in rank.kernels.items()}.values())
        kernels = ", ".join(f"{name} ({count} layers)" for name, count in counts.items())
        setting = {
            "Engine": self.engine,
            **self.about_engine,
            "Reference": self.reference.description,
            "Kernels": kernels or "those of vLLM, since no layer is quantized",
            "Ops compared": ", ".join(f"{n} {kind}" for kind, n in self._op_counts().items()),
            **self.variant_lines(),
        }
        if self.problems:
            setting = {}
        coverage = dict.fromkeys(WORKLOADS, Coverage(False, "not chosen")) | {**self.coverage}
        findings, notes = self.users_findings, [*notes, *self.notes()]
        return Report(setting, coverage, findings, notes, Sensitivity.of(findings), self.problems)
