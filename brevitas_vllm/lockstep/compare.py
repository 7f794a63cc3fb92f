"""Lockstep: compares an engine's recordings with a reference, at every site."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..numerics.bounds import SAME_IN_FLOAT64, compare_relative, summing_in_float32
from .engine_run import EngineRun
from .findings import STAGES, WRONG, Finding
from .reference import Reference
from .replay import Expected, Replay
from .segment_model import SegmentModel
from .sites import SITE_KINDS
from .sites.base import Site


def _find_sites(reference: Reference, run: EngineRun, device: torch.device) -> list[Site]:
    """In the engine's order. Sites that it never called come last."""
    order = {name: index for index, name in enumerate(run.site_order())}
    sites = [site for kind in SITE_KINDS for site in kind.find(reference, run, device)]
    return sorted(sites, key=lambda site: order.get(site.name, len(order)))


def _recorded(sites: Sequence[Site]) -> list[Site]:
    """Those with no missing or wrong call. Any other stays part of the segment around it."""
    return [site for site in sites if not list(site.check_calls())]


def _replay(
    reference: Reference, run: EngineRun, sites: Sequence[Site], dtype: torch.dtype
) -> tuple[dict[str, Tensor], SegmentModel]:
    replay = Replay(reference, {site.name for site in sites if site.replaces_layer}, dtype)
    for site in sites:
        site.attach(replay)
    return replay.run(run), replay.model


@torch.no_grad()
@summing_in_float32()
def lockstep(
    reference: Reference, run: EngineRun, dtype: torch.dtype, device: torch.device
) -> list[Finding]:
    """Every comparison, in the order of the forward pass, so that the first failure is the cause.

    The reference's compared layers run on `device`, and its segments on the CPU.
    """
    if first_problem := next(run.schedule_problems(), None):
        step, rank, problem = first_problem
        return [Finding("tokens", "schedule", "call", problem, step, (rank,), WRONG)]

    sites = _find_sites(reference, run, device)
    # Without this check, an engine that recorded nothing would pass.
    if wrong_calls := [f for site in sites if site.required for f in site.check_calls()]:
        return wrong_calls
    sites = _recorded(sites)

    rounded, _ = _replay(reference, run, sites, dtype)
    precise, model = _replay(reference, run, sites, torch.float64)
    expected = Expected(rounded, precise, dtype, model)
    return [
        finding
        for site in sites
        for finding in sorted(site.compare(expected), key=lambda f: STAGES.index(f.stage))
    ]


@torch.no_grad()
def first_float_difference(a: Reference, b: Reference, run: EngineRun) -> str | None:
    """The first site at which the segments of two models of one class differ.

    Both run the same code in float64, so they must agree far more closely than an engine can.
    """
    sites = [_recorded(_find_sites(each, run, torch.device("cpu"))) for each in (a, b)]
    first, _ = _replay(a, run, sites[0], torch.float64)
    second, _ = _replay(b, run, sites[1], torch.float64)
    for name, expected in second.items():
        if not compare_relative(first[name].double(), expected, SAME_IN_FLOAT64).ok:
            return name
    # A short request says little about far positions, so also compare the rotary frequencies.
    buffers = dict(a.model.named_buffers())
    for name, buffer in (dict(b.model.named_buffers()) | dict(b.buffers)).items():
        if name in buffers and not torch.equal(buffers[name].to(buffer), buffer):
            return name
    return None
