"""Draws latency across releases, beside the saved runs of each hardware."""

import sys
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from statistics import median

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FormatStrFormatter

from .cases import SCHEMES, SMALL_SHAPES
from .history import Run, Subject, Timing, runs_on

# The kinds of case that come first, with their titles. Any other kind follows under its own name.
_TITLES = {
    "kernel": "Linear layers, the sum over four shapes",
    "experts": "A block of experts",
    "quantizer": "Activation quantizers",
    "rotation": "Rotations",
    "attention": "Attention with a quantized softmax",
    "decode": "Engine, decode",
    "prefill": "Engine, prefill",
}
_NOT_DRAWN = "invariant", "load"
_COLUMNS, _MOST_RUNS = 4, 12
# A line has the milliseconds of the case and of its float counterpart, by the number of the run.
Line = dict[int, list[float]]


def _is_drawn(timing: Timing) -> bool:
    """A linear layer is drawn on the kernel that has a target."""
    kind = timing.subject.kind
    return timing.ours and kind not in _NOT_DRAWN and (kind != "kernel" or bool(timing.target))


def _panel(subject: Subject) -> str:
    shape = subject.shape
    if subject.kind == "kernel":
        shape = "small" if shape in SMALL_SHAPES else "large"
    settings = {"tokens": subject.tokens} | subject.settings
    words = shape, *(f"{key}: {value}" for key, value in settings.items() if value is not None)
    return ", ".join(filter(None, words))


def _sections(runs: list[Run]) -> dict[str, dict[str, dict[str, Line]]]:
    """Lines by kind, panel and scheme. A panel that the latest run lacks is left out."""
    panels = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: [0.0, 0.0])))
    for number, run in enumerate(runs, 1):
        for timing in filter(_is_drawn, run.timings.values()):
            subject = timing.subject
            point = panels[subject.kind, _panel(subject)][subject.scheme or subject.kind][number]
            for side, seconds in enumerate((timing.seconds, timing.float_seconds)):
                point[side] += median(seconds) * 1e3
    sections = {kind: {} for kind in _TITLES}
    for (kind, title), lines in panels.items():
        if any(len(runs) in line for line in lines.values()):
            sections.setdefault(kind, {})[title] = lines
    return {kind: own for kind, own in sections.items() if own}


def _draw(axes, title: str, lines: dict[str, Line], colours: dict[str, str], runs: int) -> None:
    for scheme, line in lines.items():
        own, floats = zip(*line.values(), strict=True)
        axes.plot(list(line), own, marker="o", markersize=4, color=colours[scheme])
        axes.plot(list(line), floats, "_:", color=colours[scheme], linewidth=1, markersize=10)
    axes.set_title(title, fontsize=9)
    axes.set(xlim=(0.5, runs + 0.5), ylim=(0, 1.1 * axes.get_ylim()[1]), xticks=range(1, runs + 1))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g ms"))
    axes.tick_params(labelsize=8)


def plot(runs: list[Run], file: Path) -> None:
    runs = runs[-_MOST_RUNS:]
    sections = _sections(runs)
    rows = [-(-len(panels) // _COLUMNS) for panels in sections.values()]
    heights = [0.5 + 0.17 * len(runs), *(0.35 + 1.7 * count for count in rows)]
    figure = Figure(figsize=(13, sum(heights)), layout="constrained")
    key, *parts = figure.subfigures(len(heights), height_ratios=heights)
    key.suptitle(f"Median latency on {runs[0].hardware}", fontweight="bold")
    legend = (
        f"Run {number}: {run.versions['brevitas-vllm']} with vLLM {run.versions['vllm']}, "
        f"{run.date[:10]}"
        for number, run in enumerate(runs, 1)
    )
    key.text(0.5, 0.1, "\n".join(legend), ha="center", fontsize=9)
    for part, count, (kind, panels) in zip(parts, rows, sections.items(), strict=True):
        schemes = dict.fromkeys(scheme for lines in panels.values() for scheme in lines)
        # A preset has the same colour in every section.
        order = list(dict.fromkeys([*SCHEMES, *schemes]))
        colours = {scheme: f"C{order.index(scheme)}" for scheme in schemes}
        part.suptitle(_TITLES.get(kind, kind), x=0.01, ha="left", fontweight="bold")
        *grid, margin = part.subplots(count, _COLUMNS + 1, squeeze=False).T
        cells = [axes for row in zip(*grid, strict=True) for axes in row]
        for axes, panel in zip_longest([*cells, *margin], panels.items()):
            if panel:
                _draw(axes, *panel, colours, len(runs))
            else:
                axes.set_axis_off()
        handles = [Line2D([], [], marker="o", color=c, label=x) for x, c in colours.items()]
        handles.append(Line2D([], [], marker="_", linestyle=":", color="grey", label="its float"))
        margin[0].legend(handles=handles, loc="upper left", fontsize=8, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        metadata = dict.fromkeys(("Date", "Creator", "Type", "Format"))
        figure.savefig(file, metadata=metadata if file.suffix == ".svg" else None)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for hardware in (path for path in sorted(folder.iterdir()) if any(path.glob("*.json"))):
        plot(runs_on(hardware.name, folder), hardware / "latency.svg")
        print(f"Drew {hardware / 'latency.svg'}")
