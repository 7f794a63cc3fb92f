"""Draws latency across releases, beside the saved runs of each hardware."""

import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from .history import Run, runs_on


def _panels(runs: list[Run]) -> dict[str, dict[str, dict[int, float]]]:
    """Milliseconds by panel, then line, then run. A layer's are the sum over the shapes."""
    panels = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for at, run in enumerate(runs):
        for case, timing in run.timings.items():
            kind, scheme, *rest = re.split(r"[\[\]-]", case)[:-1]
            if timing.ours and kind != "load" and (timing.target or kind != "kernel"):
                panel = f"Layers, tokens: {rest[-1]}" if rest else f"Engine, {kind}"
                panel = "Small layers, 1 token" if "-small_" in case else panel
                panels[panel][scheme][at] += median(timing.seconds) * 1e3
                if scheme == next(iter(panels[panel])):
                    panels[panel]["float"][at] += median(timing.float_seconds) * 1e3
    return panels


def plot(runs: list[Run], file: Path) -> None:
    panels = _panels(runs)
    figure = Figure(figsize=(3 * len(panels) + 1, 4), layout="constrained")
    labels = [
        f"{r.versions['brevitas-vllm']}\nvLLM {r.versions['vllm']}\n{r.date[:10]}" for r in runs
    ]
    for axes, (title, lines) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name in sorted(lines, key=lambda name: (name == "float", name)):
            style = {"color": "black", "linestyle": "--"} if name == "float" else {}
            axes.plot(*zip(*lines[name].items(), strict=True), marker="o", label=name, **style)
        axes.set(title=title, xlim=(-0.5, len(runs) - 0.5), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.set_xticks(range(len(runs)), labels, fontsize=7)
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g ms"))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"Median latency on {runs[0].hardware}")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(file, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for hardware in (path for path in sorted(folder.iterdir()) if any(path.glob("*.json"))):
        plot(runs_on(hardware.name, folder), hardware / "latency.svg")
        print(f"Drew {hardware / 'latency.svg'}")
