"""The report in words and cells, for both the terminal and the page."""

import shlex
from collections.abc import Iterator

from ..utils.text import aligned, printable
from .schema import EvaluatedModel, EvaluationReport, Interval, TaskScore

_HEADINGS = "Model", "MB", "Perplexity", "Change", "KL divergence", "Same top token", "Brevitas'"


def _reach(interval: Interval) -> float:
    return max(interval.high - interval.value, interval.value - interval.low)


def _score(score: TaskScore | None) -> str:
    if score is None:
        return ""
    return f"{score.value:.3f}" + ("" if score.stderr is None else f" ±{1.96 * score.stderr:.3f}")


def _quality(model: EvaluatedModel) -> list[str]:
    if not model.quality:
        return ["", "", ""]
    ratio, kl, top = model.quality.perplexity_ratio, model.quality.kl, model.quality.same_top_token
    return [
        f"{ratio.value - 1:+.1%} ±{100 * _reach(ratio):.1f}",
        f"{kl.value:.4f} ±{_reach(kl):.4f}",
        f"{top.value:.1%} ±{100 * _reach(top):.1f}",
    ]


def rows(report: EvaluationReport) -> list[list[str]]:
    """The first row has the headings."""
    tasks, base = list(report.original.tasks), report.original.speed

    def row(model: EvaluatedModel) -> list[str]:
        own, speed = model.recorded, model.speed
        return [
            model.name,
            f"{model.bytes / 1e6:.1f}",
            f"{model.perplexity.value:.2f} ±{_reach(model.perplexity):.2f}",
            *_quality(model),
            f"{own.perplexity:.2f} {'agrees' if own.agrees else 'DIFFERS'}" if own else "",
            f"{speed.prefill:,.0f} ({speed.prefill / base.prefill:.1f}x)",
            f"{speed.decode:,.1f} ({speed.decode / base.decode:.1f}x)",
            *(_score(model.tasks.get(name)) for name in tasks),
        ]

    return [[*_HEADINGS, "Prefill", "Decode", *tasks], *map(row, report.models)]


def layer_rows(model: EvaluatedModel, count: int) -> list[list[str]]:
    total = sum(layer.kl for layer in model.layers) or 1
    return [
        [layer.name, f"{layer.kl / total:.1%}", f"{layer.extra_bytes / 1e6:+.1f} MB"]
        for layer in model.layers[:count]
    ]


def keep_float_option(model: EvaluatedModel, count: int) -> str:
    return "--keep-float " + shlex.quote(",".join(layer.name for layer in model.layers[:count]))


def method(report: EvaluationReport) -> str:
    return (
        f"{report.tokens:,} tokens of {report.text}, in windows of {report.window:,}. Each ± is a "
        "95% confidence interval. Speeds are tokens a second for one request, at TP "
        f"{report.tp}, with {report.platform}."
    )


def _agreement(report: EvaluationReport) -> str:
    compared = [model.recorded for model in report.models if model.recorded]
    if not compared:
        return "No served perplexity was compared with Brevitas'."
    if report.disagreeing:
        found = (
            f"{model.name} by {own.difference:+.2%}, where rounding explains {own.tolerance:.2%}"
            for model in report.disagreeing
            if (own := model.recorded)
        )
        return (
            f"FAILED: the served perplexity differs from the recorded one for {'; '.join(found)}. "
            "Check that the original is the right model, and run `verify`."
        )
    return (
        f"The served perplexity agrees with Brevitas' for every model that has a record "
        f"({len(compared)} of {len(report.models)}). The largest difference is "
        f"{max(abs(own.difference) for own in compared):.2%}, and the widest tolerance "
        f"{max(own.tolerance for own in compared):.2%}."
    )


def verdict(report: EvaluationReport) -> str:
    failures = (f"FAILED: {name} was not served: {why}" for name, why in report.not_served.items())
    return "\n".join([*failures, _agreement(report)])


def table_lines(report: EvaluationReport) -> Iterator[str]:
    yield from aligned([[printable(cell, keep="") for cell in row] for row in rows(report)])
    yield from ("", method(report))


def closing_lines(report: EvaluationReport, layers: int) -> Iterator[str]:
    yield from report.notes
    for model in report.checkpoints:
        if listed := layer_rows(model, layers):
            yield from (
                "",
                f"The layers that add most error to {model.name}, and their cost in float:",
            )
            yield from (f"  {line}" for line in aligned(listed))
            yield f"  {keep_float_option(model, layers)}"
    yield from ("", *verdict(report).split("\n"))
