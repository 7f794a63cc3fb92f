"""Writes the report's files, and lays out its plot of quality against size."""

import math
from dataclasses import dataclass
from pathlib import Path

from ..reports.folder import ReportFiles
from ..reports.pages import templates
from ..utils.secrets import without_secrets
from . import table
from .schema import EvaluationReport

_RECORD, _PAGE = "evaluation.json", "evaluation.html"
FILES = ReportFiles(
    {
        _RECORD: r'\s*\{\s*"format_version": ?\d+,\s*"date":[^{]*"platform":[^{]*"tp":',
        _PAGE: r"\s*<!doctype html>.*<title>brevitas-vllm evaluation",
    }
)
WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 900, 330, 70, 16, 286
# A divergence below this is drawn at it, since the axis is logarithmic.
_LEAST_KL, _LINE_HEIGHT, _LABEL_WIDTH = 1e-6, 13, 120


@dataclass(frozen=True)
class _Dot:
    name: str
    x: float
    y: float
    low: float
    high: float
    label_y: float


@dataclass(frozen=True)
class _SizePlot:
    dots: list[_Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    original: float


def _plot(report: EvaluationReport) -> _SizePlot:
    kls = [(model, model.quality.kl) for model in report.checkpoints if model.quality]
    kls = [(model, kl) for model, kl in kls if math.isfinite(kl.high)]
    decades = [math.log10(max(kl.value, _LEAST_KL)) for _, kl in kls] or [0]
    low, high = math.floor(min(decades) - 0.1), math.ceil(max(decades) + 0.1)
    widest = 1.15 * max(model.bytes for model in report.models)

    def x_of(size: float) -> float:
        return round(LEFT + size / widest * (WIDTH - LEFT), 1)

    def y_of(kl: float) -> float:
        share = (math.log10(max(kl, 10.0**low)) - low) / (high - low)
        return round(BOTTOM - min(share, 1) * (BOTTOM - TOP), 1)

    dots: list[_Dot] = []
    for model, kl in sorted(kls, key=lambda pair: -pair[1].value):
        x, y = x_of(model.bytes), y_of(max(kl.value, _LEAST_KL))
        above = (dot.label_y + _LINE_HEIGHT for dot in dots if abs(dot.x - x) < _LABEL_WIDTH)
        dots.append(_Dot(model.name, x, y, y_of(kl.low), y_of(kl.high), max([y, *above])))
    step = 10 ** math.floor(math.log10(widest))
    step = step // 2 if widest < 4 * step else step
    x_ticks = [(x_of(size), f"{size / 1e6:,g}") for size in range(0, int(widest), step)]
    y_ticks = [(y_of(10.0**decade), f"{10.0**decade:g}") for decade in range(low, high + 1)]
    return _SizePlot(dots, x_ticks, y_ticks, x_of(report.original.bytes))


def write_evaluation(report: EvaluationReport, folder: Path, layers: int) -> None:
    report = EvaluationReport.model_validate(without_secrets(report.model_dump()))
    box = {"width": WIDTH, "height": HEIGHT, "left": LEFT, "top": TOP, "bottom": BOTTOM}
    page = templates().get_template(f"{_PAGE}.jinja")
    text = page.render(report=report, table=table, plot=_plot(report), box=box, layers=layers)
    FILES.write(folder, {_RECORD: report.model_dump_json(indent=1), _PAGE: text})
