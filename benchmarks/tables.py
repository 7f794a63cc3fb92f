"""The two tables that end a run: every case's speed, and every kernel for each format."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from .cases import ENOUGH_BANDWIDTH, LLAMA_CPP, PEER_TARGETS, TABLE_SHAPE
from .history import Failure, Run, Timing

_LONGEST_REASON = 200


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """`sides` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, sides, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()


def _roofline(timing: Timing) -> str:
    """The roofline is the lower of two limits, so the larger share is that of the roofline."""
    shares = {"bandwidth": timing.bandwidth_share or 0, "float peak": timing.compute_share or 0}
    limit = max(shares, key=shares.__getitem__)
    return f"{shares[limit]:4.0%} of {limit}" if shares[limit] else ""


def _cells(timing: Timing) -> list[str]:
    speed = f"{timing.speed:.2f}x {timing.float_dtype}"
    return [f"{median(timing.seconds) * 1e3:.3f} ms", speed, _roofline(timing)]


def _verdict(target: float, is_met: bool) -> str:
    return f"target {target:g}: {'met' if is_met else 'MISSED'}"


def _beside_llama_cpp(timing: Timing, run: Run) -> str | None:
    """Both speeds are over that of the same bf16 engine, timed next to each."""
    own = timing.subject
    same_work = replace(own, kind=f"{LLAMA_CPP}_{own.kind}", scheme=None)
    peers = [x for x in run.timings.values() if replace(x.subject, scheme=None) == same_work]
    if not peers:
        return None
    fastest = max(peers, key=lambda peer: peer.speed)
    ratio = timing.speed / fastest.speed
    remark = f"{ratio:.2f} of llama.cpp's {fastest.subject.scheme}, which is not exact"
    is_alone = own.settings.get("requests", 1) == 1 and own.settings["threads"] == "one"
    target = is_alone and own.shape == "smollm2" and PEER_TARGETS.get((own.kind, own.scheme))
    return f"{remark}; {_verdict(target, ratio >= target)}" if target else remark


def _remark(timing: Timing, run: Run) -> str:
    subject = timing.subject
    if remark := _beside_llama_cpp(timing, run):
        return remark
    if subject.kind == "invariant":
        for usual in run.timings.values():
            if replace(usual.subject, kind=subject.kind, chosen=None) == subject != usual.subject:
                return f"{usual.speed / timing.speed:.2f} times as long as by default"
    if timing.target is None:
        return f"on {subject.kernel}" if subject.chosen else ""
    is_at_limit = subject.tokens == 1 and (timing.bandwidth_share or 0) >= ENOUGH_BANDWIDTH
    return _verdict(timing.target, timing.speed >= timing.target or is_at_limit)


def speeds(run: Run) -> Iterator[str]:
    rows = [[case, *_cells(timing), _remark(timing, run)] for case, timing in run.timings.items()]
    return _aligned(rows, "<>><<")


def _kernel_cells(result: Timing | Failure) -> list[str]:
    error = "" if result.error_share is None else f"{result.error_share:.2f}"
    if isinstance(result, Timing):
        return [error, *_cells(result), f"with {result.departure}" if result.departure else ""]
    reason = " ".join(result.reason.split())[:_LONGEST_REASON]
    return [error, result.verdict.upper(), "", "", reason]


def _place(result: Timing | Failure) -> tuple[int | None, float]:
    return result.subject.tokens, median(result.seconds) if isinstance(result, Timing) else math.inf


def kernels(run: Run) -> Iterator[str]:
    """For each format and batch, the fastest kernel comes first, and those that failed last."""
    by_format = defaultdict(list)
    for result in run.results.values():
        if result.subject.shape == TABLE_SHAPE and result.subject.chosen is not None:
            by_format[result.subject.scheme].append(result)
    rows = [["format", "tokens", "", "kernel", "error", "latency", "speed", "roofline", ""]]
    for results in by_format.values():
        for result in sorted(results, key=_place):
            own = result.subject
            start = own.scheme, str(own.tokens), "*" if own.chosen else "", own.kernel
            rows.append([*start, *_kernel_cells(result)])
    if by_format:
        yield from _aligned(rows, "<><<>>><<")
        yield "An engine chooses the kernel with a *. An error is a share of the bound."
