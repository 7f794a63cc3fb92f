"""Compares the variants of one request with each other, bit for bit, to find what a batch changes.

This needs no reference. Lockstep has shown that each variant is right up to rounding.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..numerics.bounds import exactly
from .findings import Finding, Stage
from .recordings.digests import OUTPUT, row_digests
from .recordings.engine_run import EngineRun
from .sites.base import Site
from .workloads.invariant import ALONE

# By the tensor's name in a call, the part of a site's input that it is.
_PARTS = {"query": "queries", "key": "keys", "value": "values"}


def _pairs(run: EngineRun) -> dict[str, Tensor]:
    """For each variant, [2, tokens]: its rows, and those of the same tokens when they ran alone."""
    rows: dict[str, dict[tuple[int, ...], int]] = {}
    for sequence in run.sequences:
        if variant := run.requests[sequence.request_id].variant:
            for at in range(sequence.first_own, len(sequence.rows)):
                rows.setdefault(variant, {})[*sequence.tokens[: at + 1]] = sequence.rows[at]
    alone = rows.pop(ALONE, {})
    pairs = {v: [(row, alone[key]) for key, row in rows[v].items() if key in alone] for v in rows}
    return {variant: torch.tensor(own).T for variant, own in pairs.items() if own}


def _digests(site: Site, rank: int) -> dict[str, tuple[Tensor, Tensor]]:
    """For each tensor of the site's calls: whether each row of the run has it, and its digest."""
    count = len(site.run.step_of)
    found: dict[str, tuple[Tensor, Tensor]] = defaultdict(
        lambda: (torch.zeros(count, dtype=torch.bool), torch.zeros(count, dtype=torch.int64))
    )
    for step, by_rank in site.calls.items():
        sample, rows = site.samples.get(step, {}).get(rank), site.rows(step)
        for name, own in (sample.digests if sample else row_digests(by_rank[rank])).items():
            known, digests = found[name]
            known[rows], digests[rows] = True, own[: len(rows)]
    return found


def _compare(site: Site, pairs: Mapping[str, Tensor]) -> Iterator[Finding]:
    by_rank = {rank: _digests(site, rank) for rank in site.first_calls}
    for name in dict.fromkeys(name for own in by_rank.values() for name in own):
        stage: Stage = "output" if name == OUTPUT else "input"
        for rank, own in by_rank.items():
            for variant, both in pairs.items() if name in own else ():
                known, digests = own[name]
                rows, alone = both[:, known[both].all(0)]
                if len(rows):
                    distance = exactly(digests[rows] != digests[alone])
                    finding = site.finding(stage, f"other bits {variant}", rows, [rank], distance)
                    yield replace(finding, part=_PARTS.get(name, ""))


def _with_kernels(finding: Finding, site: Site) -> Finding:
    kernels = getattr(site.first_calls[finding.ranks[0]], "kernels", ())
    remark = f"It ran on {' and '.join(kernels)}"
    return replace(finding, remarks=(remark,)) if kernels and finding.stage == "output" else finding


def compare_variants(sites: Sequence[Site], lockstep: Sequence[Finding]) -> Iterator[Finding]:
    """In the order of the forward pass. Lockstep's findings say which op is before each site."""
    ops = {(each.site, each.part): each.op for each in lockstep if each.stage == "input"}
    pairs = _pairs(sites[0].run)
    for site in sites:
        if site.calls and site.has_token_rows and not list(site.check_calls()):
            for each in _compare(site, pairs):
                op = ops.get((each.site, each.part), "") if each.stage == "input" else ""
                yield replace(each if each.ok else _with_kernels(each, site), op=op)


def describe_determinism(findings: Sequence[Finding], largest_step: int) -> str:
    if not (first := next((each for each in findings if not each.ok), None)):
        count, steps = len({each.site for each in findings}), f"of up to {largest_step:,} tokens"
        return f"the batch changed no bit of a request at any of {count} sites, in steps {steps}"
    count = int(first.distance.error)
    tokens = f"{count} token{'s' * (count != 1)} had {first.measure}"
    tokens += ", in the compiled engine without the recorder" * first.unrecorded
    line = f"the first op whose result depends on its batch is {first.place}, where {tokens}"
    return ". ".join([line, *first.remarks])
