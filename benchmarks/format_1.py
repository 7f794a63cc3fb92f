"""Reads a saved run of format 1, in which only a case's name said what it timed."""

from typing import Any

_LAYER = "scheme", "shape", "kernel", "tokens"
# What stood between the brackets of each kind of case. An engine's had only its scheme.
_FIELDS = {
    **dict.fromkeys(("kernel", "invariant", "other"), _LAYER),
    "other_brevitas": ("scheme", "tokens"),
}


def _subject(case: str, timing: dict[str, Any]) -> dict[str, Any]:
    kind, _, inside = case.removesuffix("]").partition("[")
    names, values = _FIELDS.get(kind, ("scheme",)), inside.split("-")
    if len(values) != len(names):
        return {"kind": kind}
    subject: dict[str, Any] = {"kind": kind, **dict(zip(names, values, strict=True))}
    if "tokens" in subject:
        subject["tokens"] = int(subject["tokens"])
    if kind == "kernel":  # Only the chosen kernel had a target.
        subject["chosen"] = timing.get("target") is not None
    return subject


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    timings = {case: t | {"subject": _subject(case, t)} for case, t in saved["timings"].items()}
    return saved | {"timings": timings, "failures": {}}
