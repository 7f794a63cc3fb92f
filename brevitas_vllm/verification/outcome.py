"""What lockstep found on one checkpoint, and what that covers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..lockstep.engine_run import ROWS_PER_STEP, EngineRun
from ..lockstep.findings import Finding
from ..lockstep.recording import Step
from ..lockstep.reference import Reference
from ..lockstep.sites.router import RouterCall
from ..lockstep.workloads.base import Coverage
from ..models.names import expands_latents, expert_of, holds_state, in_tower
from .preflight import Preflight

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

    @property
    def problems(self) -> Sequence[str]:
        """These fail the verdict without any comparison, as an edited config does."""
        return self.preflight.problems

    @property
    def steps(self) -> Iterator[Step]:
        """Those of every workload and rank."""
        return (s for run in self.runs.values() for each in run.recordings for s in each.steps)

    def findings_of(self, name: str) -> list[Finding]:
        """`name` is a key of `coverage`. Those of "long, unrecorded" count for both its names."""
        return [each for each in self.findings if name in each.workload.split(", ")]

    def _routers(self) -> set[str]:
        return {name for run in self.runs.values() for name in run.sites_with(RouterCall)}

    def lost_sites(self, workload: str) -> list[str]:
        """Sites that the engine showed at times, but not in every step of this workload."""
        own = [each for each in self.findings if each.workload == workload]
        if any(each.stage == "call" for each in own):
            return []
        compared = {each.site for each in own}
        shown = dict.fromkeys(name for run in self.runs.values() for name in run.site_order())
        # These do not run in every step. A router's weak spots have their own note.
        routers = self._routers()
        return [
            name
            for name in shown
            if name not in compared | routers
            and not (expert_of(name) is not None or in_tower(name) or expands_latents(name))
        ]

    @property
    def uncompared(self) -> list[str]:
        """The reference's layers that have no finding."""
        compared = {finding.site for finding in self.findings}
        return [name for name in self.reference.layers if name not in compared]

    def _weak_spots(self) -> Iterator[str]:
        routers = self._routers() - {finding.site for finding in self.findings}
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
        yield from self.preflight.notes
        if self.problems:
            return
        reference, uncompared = self.reference, self.uncompared
        if caveat := reference.architecture.caveat:
            yield caveat
        if any(run.sample_seed is not None for run in self.runs.values()):
            yield (
                "The model is large, so what linear layers and attention compute was checked on "
                f"{ROWS_PER_STEP} seeded rows of each step. Segments and logits were checked whole."
            )
        if count := sum(holds_state(name) for name, _ in reference.model.named_modules()):
            yield (
                f"The {count} recurrent layers have no site of their own. Each was compared at the "
                "input of its output projection, with its state computed anew from the first token."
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
                    f"In the workload {workload}, {len(lost)} sites such as {lost[0]} were missing "
                    "from some steps. They were compared only as part of a longer segment."
                )
        # Without an image, the note above already says that the tower is unchecked.
        uncompared = [name for name in uncompared if had_image or not in_tower(name)]
        if not (uncompared and self.runs):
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
