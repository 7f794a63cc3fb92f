"""Saved runs, and what counts as a regression against one."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import NormalDist, median

FORMAT_VERSION = 1
# A regression is both this much slower, relative to float, and this unlikely to be chance.
LARGE, SIGNIFICANT = 1.17, 0.05


class HistoryError(ValueError):
    pass


@dataclass(frozen=True)
class Timing:
    """Seconds for one call in each round, and for the float call just before it."""

    seconds: list[float]
    float_seconds: list[float]
    float_dtype: str
    ours: bool  # whether the kernel is ours; only those count as regressions
    target: float | None = None
    bandwidth_share: float | None = None
    compute_share: float | None = None

    @property
    def speeds(self) -> list[float]:
        return [theirs / own for own, theirs in zip(self.seconds, self.float_seconds, strict=True)]

    @property
    def speed(self) -> float:
        return median(self.speeds)

    @property
    def best_speed(self) -> float:
        """The speedup from each side's fastest round, which other load disturbed the least."""
        return min(self.float_seconds) / min(self.seconds)


@dataclass(frozen=True)
class Run:
    hardware: str
    versions: dict[str, str | None]
    date: str
    timings: dict[str, Timing] = field(default_factory=dict)

    def save(self, folder: Path) -> Path:
        """Writes the run to a new file, and fails rather than overwrite an earlier one."""
        name = "_".join(f"{package}-{version}" for package, version in self.versions.items())
        file = folder / self.hardware / f"{name}_{self.date.replace(':', '')}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        head = {"format_version": FORMAT_VERSION, **asdict(self), "timings": None}
        # A line for each case, so that the file can be read.
        lines = (
            f" {json.dumps(case)}: {json.dumps(asdict(t))}" for case, t in self.timings.items()
        )
        with file.open("x", encoding="utf-8") as stream:
            stream.write(
                json.dumps(head).removesuffix("null}") + "{\n" + ",\n".join(lines) + "\n}}\n"
            )
        return file


def load(file: Path) -> Run:
    try:
        saved = json.loads(file.read_bytes())
        if (found := saved.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"its format_version is {found!r}, and not {FORMAT_VERSION}")
        return Run(**saved | {"timings": {c: Timing(**t) for c, t in saved["timings"].items()}})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise HistoryError(f"Cannot read {file} as a saved run: {error}") from None


def runs_on(hardware: str, folder: Path) -> list[Run]:
    """Oldest first."""
    return sorted(map(load, (folder / hardware).glob("*.json")), key=lambda run: run.date)


def baseline(hardware: str, folder: Path, file: Path | None = None) -> Run:
    runs = [load(file)] if file else runs_on(hardware, folder)
    if not runs:
        raise HistoryError(f"No run on this hardware, {hardware}, is saved. Use --save first.")
    if runs[-1].hardware != hardware:
        raise HistoryError(
            f"That run is from {runs[-1].hardware}, and this is {hardware}. Speeds on different "
            "hardware cannot be compared."
        )
    return runs[-1]


def _chance(before: list[float], after: list[float]) -> float:
    """The Mann-Whitney p-value: the chance that noise puts `after` this far below `before`."""
    pairs = len(before) * len(after)
    lower = sum((b > a) + (b == a) / 2 for b in before for a in after)
    deviation = math.sqrt(pairs * (len(before) + len(after) + 1) / 12)
    return NormalDist(pairs / 2, deviation).cdf(pairs - lower + 0.5)


def slowdown(before: Timing, after: Timing) -> float:
    return min(before.speed / after.speed, before.best_speed / after.best_speed)


def has_regressed(before: Timing, after: Timing) -> bool:
    significant = _chance(before.speeds, after.speeds) < SIGNIFICANT
    return after.ours and slowdown(before, after) > LARGE and significant


def regressions(before: Run, after: Run, deselected: set[str]) -> list[str]:
    found = []
    for case, old in before.timings.items():
        if (new := after.timings.get(case)) is None:
            found += [] if case in deselected else [f"{case} has gone missing"]
        elif has_regressed(old, new):
            speeds = f"{old.speed:.2f} then, {new.speed:.2f} now"
            found.append(
                f"{case} takes {slowdown(old, new):.2f} times as long; speed over float: {speeds}"
            )
    return found
