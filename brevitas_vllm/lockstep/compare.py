"""Lockstep: compares an engine's recordings with a reference, at every site."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..numerics.bounds import SAME_IN_FLOAT64, compare_relative
from ..numerics.cublas import summing_in_float32
from ..numerics.slopes import Slope
from .findings import GAIN, SCALE, STAGES, WRONG, Finding
from .ops import Expected
from .recordings.engine_run import EngineRun
from .recordings.sequences import ScheduleError
from .recordings.spill import Spilled, SpillFile
from .reference_pass import Batch, ReferencePass, batches
from .references.precise import precise_dtype
from .references.reference import Reference
from .sites import SITE_KINDS, UNRECORDED_SITE_KINDS
from .sites.base import Site

# Is given some work and its name, and shows how far the work has got while it is iterated over.
Track = Callable[[Sequence[Any], str], Iterable[Any]]
_TOWARD_ZERO = "A back end that rounds toward zero has such a slope"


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
    """Those with no missing or wrong call. Any other stays part of the op around it."""
    return [site for site in sites if not list(site.check_calls())]


def _attached(
    reference: Reference, sites: Sequence[Site], precise: torch.dtype | None = None
) -> ReferencePass:
    replaced = {site.name for site in sites if site.replaces_layer}
    attached = ReferencePass(reference, sites[0].run, replaced, precise)
    for site in sites:
        site.attach(attached)
    return attached


def _measure_ops(
    rounded: ReferencePass, precise: ReferencePass, batch: Batch, sites: Sequence[Site]
) -> None:
    """The pass in the engine's dtype shows what rounding does, and the wide one is the truth."""
    by_name, run = {site.name: site for site in sites}, sites[0].run
    kept: dict[tuple[str, str], Spilled] = {}

    def keep(site: str, part: str, offered: Expected) -> None:
        values = offered.take(by_name[site].can_compare(offered.rows)).values
        kept[site, part] = file.append(
            values.to(rounded.dtype) if values.is_floating_point() else values
        )
        run.release_memory()

    def measure(site: str, part: str, offered: Expected) -> None:
        expected = offered.take(by_name[site].can_compare(offered.rows))
        by_name[site].measure(part, expected, file.read(kept[site, part]))
        run.release_memory()

    with closing(SpillFile()) as file:
        rounded.run(batch, keep)
        precise.run(batch, measure)


def _expected_at(
    precise: ReferencePass, all_batches: Sequence[Batch], finding: Finding
) -> Expected:
    assert finding.token
    row, found = finding.token.row, []

    def keep(site: str, part: str, offered: Expected) -> None:
        if (site, part) == (finding.site, finding.part):
            own = offered.take(offered.rows == row)
            found.append(replace(own, values=own.values.clone()))

    precise.run(next(each for each in all_batches if row in each.rows[each.own]), keep)
    return found[0]


def _explained(finding: Finding, site: Site, reference: Reference, expected_at: Any) -> Finding:
    """A workload's first failure, with the op as `replay` runs it."""
    distance, remarks = finding.distance, list[str]()
    is_gain = isinstance(distance, Slope) and finding.measure == GAIN
    if is_gain and distance.fits_rounding_toward_zero(reference.model.dtype):  # type: ignore[attr-defined]
        remarks.append(_TOWARD_ZERO)
    op = None if finding.stage == "call" else site.failed_op(finding, reference, expected_at)
    if op and isinstance(distance, Slope):
        op = op.with_slope("by_scale" if finding.measure == SCALE else None)
    elif op and not op.bound and op.op != "linear":
        op = replace(op, bound=distance.bound)
    return replace(finding, remarks=tuple(remarks), failed_op=op)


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

    The reference's compared layers run on `device`, one at a time, and its other ops on the CPU.
    With `only_logits`, the engine has recorded nothing else, and the whole model is one op.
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
    rounded = _attached(reference, sites)
    precise = _attached(reference, sites, precise_dtype(reference.model.dtype))
    for batch in track(all_batches, "ops"):
        _measure_ops(rounded, precise, batch, sites)
    findings, expected_at = list[Finding](), partial(_expected_at, precise, all_batches)
    has_failed = False
    for site in track(sites, "layers"):
        for finding in sorted(site.compare(precise.model), key=lambda f: STAGES.index(f.stage)):
            is_first = not (finding.ok or finding.is_departure or has_failed)
            findings.append(
                _explained(finding, site, reference, expected_at) if is_first else finding
            )
            has_failed |= is_first
        run.release_memory()
    # A departure is known and explained, so any other failure comes first.
    findings.sort(key=lambda each: each.is_departure)
    return [replace(each, unrecorded=True) for each in findings] if only_logits else findings


@dataclass(frozen=True)
class FloatParts:
    """What a reference computes in float64 between its layers for one request, and its buffers."""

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
    precise.run(batch, lambda site, _, own: values.update({site: own.values.clone()}))
    buffers = {name: reference.values_of(name, x) for name, x in reference.model.named_buffers()}
    return FloatParts(values, buffers)
