"""Which findings a test answers for, and how it fails."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, islice

import pytest

from brevitas_vllm.lockstep.findings import Finding

from .results import MEASURED, MismatchError

_SHOWN, _SHOWN_PER_SITE = 8, 4
# A test asks for these by their names.
_NAMED_KINDS = "embedding", "linear", "attention operand", "quantized softmax", "logits", "sampler"


def findings_for(findings: Sequence[Finding], layers: Collection[str]) -> Iterator[Finding]:
    """Those of these layers, and those of any other site just before one of them."""
    before: list[Finding] = []
    for finding in findings:
        # A broken recording leaves nothing to compare, and a router belongs to no layer.
        if finding.stage == "call" or finding.kind == "router":
            yield finding
        elif finding.kind not in _NAMED_KINDS:
            before.append(finding)
        else:
            yield from (*before, finding) if finding.site in layers else ()
            before = []


def _message(failures: Sequence[Finding]) -> str:
    by_site = groupby(failures, lambda finding: finding.site)
    lines = [str(f) for _, group in by_site for f in islice(group, _SHOWN_PER_SITE)][:_SHOWN]
    more = len(failures) - len(lines)
    return "\n".join(lines + [f"and {more} more"] * bool(more))


def check_findings(
    item: pytest.Item, findings: Sequence[Finding], needed: Collection[str], hint: str = ""
) -> None:
    """Fail unless every finding is within its bound, and each needed site's output has one."""
    assert needed
    failures = [finding for finding in findings if not finding.ok]
    item.stash[MEASURED] = {
        "share": max((finding.distance.share for finding in findings), default=None),
        "layer": failures[0].site if failures else None,
    }
    if failures:
        raise MismatchError(f"{_message(failures)}\n{hint}".strip())
    compared = {finding.site for finding in findings if finding.stage in ("output", "result")}
    if missing := sorted(set(needed) - compared):
        raise MismatchError(f"{missing[0]}: its output was never compared ({len(missing)} in all)")
