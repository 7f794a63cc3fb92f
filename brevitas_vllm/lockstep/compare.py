"""Lockstep: compares an engine's recordings with a reference, at every site."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..numerics.bounds import SAME_IN_FLOAT64, compare_relative, summing_in_float32
from .engine_run import EngineRun
from .findings import STAGES, WRONG, Finding
from .reference import Reference
from .reference_pass import Batch, ReferencePass, batches
from .sequences import ScheduleError
from .sites import SITE_KINDS, UNRECORDED_SITE_KINDS
from .sites.base import Site
from .spill import Spilled, SpillFile

# Is given some work and its name, and shows how far the work has got while it is iterated over.
Track = Callable[[Sequence[Any], str], Iterable[Any]]


def find_sites(
    reference: Reference,
    run: EngineRun,
    device: torch.device,
    kinds: Sequence[type[Site]] = SITE_KINDS,
) -> list[Site]:
    """In the engine's order. Sites that it never called come last."""
    order = {name: index for index, name in enumerate(run.site_order())}
    sites = [site for kind in kinds for site in kind.find(reference, run, device)]
    return sorted(sites, key=lambda site: order.get(site.name, len(order)))


def _recorded(sites: Sequence[Site]) -> list[Site]:
    """Those with no missing or wrong call. Any other stays part of the segment around it."""
    return [site for site in sites if not list(site.check_calls())]


def _attached(reference: Reference, sites: Sequence[Site], dtype: torch.dtype) -> ReferencePass:
    attached = ReferencePass(reference, {site.name for site in sites if site.replaces_layer}, dtype)
    for site in sites:
        site.attach(attached)
    return attached


def _measure_segments(
    rounded: ReferencePass, precise: ReferencePass, batch: Batch, sites: Sequence[Site]
) -> None:
    """The pass in the engine's dtype shows how much rounding can do, and float64 is the truth."""
    by_name, run = {site.name: site for site in sites}, sites[0].run
    kept: dict[str, Spilled] = {}

    def keep(site: str, rows: Tensor, values: Tensor) -> None:
        kept[site] = file.append(values)
        run.release_memory()

    def measure(site: str, rows: Tensor, values: Tensor) -> None:
        mode = precise.model.float64_mode
        if not by_name[site].feeds_attention:
            by_name[site].segment_has_attention |= mode.has_attended
            mode.has_attended = False
        by_name[site].measure_segment(rows, file.read(kept[site]), values, rounded.dtype)
        run.release_memory()

    with closing(SpillFile()) as file:
        rounded.run(batch, keep)
        precise.run(batch, measure)


@torch.no_grad()
@summing_in_float32()
def lockstep(
    reference: Reference,
    run: EngineRun,
    device: torch.device,
    *,
    only_logits: bool = False,
    track: Track = lambda work, _: work,
) -> list[Finding]:
    """Every comparison, in the order of the forward pass, so that the first failure is the cause.

    The reference's compared layers run on `device`, and its segments on the CPU. With
    `only_logits`, the engine has recorded nothing else, and the whole model is one segment.
    """
    try:
        all_batches = list(batches(run))
    except ScheduleError as error:
        where = error.step, (error.rank,)
        return [Finding("tokens", "schedule", "call", error.problem, *where, WRONG, run.workload)]

    sites = find_sites(reference, run, device, UNRECORDED_SITE_KINDS if only_logits else SITE_KINDS)
    # Without this check, an engine that recorded nothing would pass.
    if wrong_calls := [f for site in sites if site.required for f in site.check_calls()]:
        return wrong_calls
    sites = _recorded(sites)

    rounded = _attached(reference, sites, reference.model.dtype)
    precise = _attached(reference, sites, torch.float64)
    for batch in track(all_batches, "segments"):
        _measure_segments(rounded, precise, batch, sites)
    findings = []
    for site in track(sites, "sites"):
        findings += sorted(site.compare(precise.model), key=lambda f: STAGES.index(f.stage))
        run.release_memory()
    return findings


@dataclass(frozen=True)
class FloatParts:
    """What a reference's segments compute in float64 for one request, by site, and its buffers."""

    sites: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]

    def first_difference(self, other: "FloatParts") -> str | None:
        """Two models of one class must agree here far more closely than an engine can."""
        for name, expected in other.sites.items():
            if not compare_relative(self.sites[name].double(), expected, SAME_IN_FLOAT64).ok:
                return name
        # A short request says little about far positions, so also compare the rotary frequencies.
        for name, buffer in other.buffers.items():
            if name in self.buffers and not torch.equal(self.buffers[name].to(buffer), buffer):
                return name
        return None


@torch.no_grad()
def float_parts(reference: Reference, run: EngineRun) -> FloatParts:
    sites = _recorded(find_sites(reference, run, torch.device("cpu")))
    values: dict[str, Tensor] = {}
    (batch,) = batches(run)
    precise = _attached(reference, sites, torch.float64)
    precise.run(batch, lambda site, _, own: values.update({site: own.clone()}))
    buffers = {name: reference.values_of(name, x) for name, x in reference.model.named_buffers()}
    return FloatParts(values, buffers)
