"""What a run records, and the folder of saved runs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Literal

from brevitas_vllm.utils.user_files import write_whole

from . import format_1

FORMAT_VERSION = 2


class HistoryError(ValueError):
    pass


@dataclass(frozen=True)
class Subject:
    """What a case times. A field that does not apply, or that was not recorded, is None."""

    kind: str
    scheme: str | None = None
    shape: str | None = None
    tokens: int | None = None
    # The case's other parameters, such as an engine's requests and threads.
    settings: dict[str, str | int] = field(default_factory=dict)
    kernel: str | None = None
    chosen: bool | None = None  # whether an engine would use this kernel here

    def is_rival_of(self, other: "Subject") -> bool:
        """Whether both are kernels for the same work, of which an engine chooses one."""
        both = {(x.scheme, x.shape, x.tokens) for x in (self, other)}
        return len(both) == 1 and None not in (self.chosen, other.chosen)


@dataclass(frozen=True)
class Timing:
    """Seconds for one call in each round, and for the float call just before it."""

    subject: Subject
    seconds: list[float]
    float_seconds: list[float]
    float_dtype: str
    ours: bool
    target: float | None = None
    bandwidth_share: float | None = None
    compute_share: float | None = None
    error_share: float | None = None  # of the bound
    departure: str | None = None  # that the reference had to follow, for another method's kernel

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
class Failure:
    """A kernel that was not timed."""

    subject: Subject
    verdict: Literal["wrong", "cannot run"]
    error_share: float | None = None
    # It is printed but not saved, since an error's text may have paths and host names.
    reason: str = field(default="", compare=False)


def _section(results: dict[str, Any]) -> str:
    """A line for each case, so that the file can be read."""
    saved = {case: asdict(result) for case, result in results.items()}
    for fields in saved.values():
        fields.pop("reason", None)
    lines = (f"\n {json.dumps(case)}: {json.dumps(fields)}" for case, fields in saved.items())
    return "{" + ",".join(lines) + "\n}"


@dataclass(frozen=True)
class Run:
    hardware: str
    versions: dict[str, str | None]
    date: str
    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)

    @property
    def results(self) -> dict[str, Timing | Failure]:
        return {**self.timings, **self.failures}

    def record(self, case: str, result: Timing | Failure) -> None:
        """Replaces any earlier result of this case."""
        self.timings.pop(case, None)
        self.failures.pop(case, None)
        if isinstance(result, Timing):
            self.timings[case] = result
        else:
            self.failures[case] = result

    def to_json(self) -> str:
        head = {"format_version": FORMAT_VERSION}
        head |= {key: getattr(self, key) for key in ("hardware", "versions", "date")}
        sections = f'"timings": {_section(self.timings)}, "failures": {_section(self.failures)}'
        return f"{json.dumps(head).removesuffix('}')}, {sections}}}\n"

    def save(self, folder: Path) -> Path:
        """Writes the run to a new file, and fails rather than overwrite an earlier one."""
        name = "_".join(f"{package}-{version}" for package, version in self.versions.items())
        file = folder / self.hardware / f"{name}_{self.date.replace(':', '')}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(self.to_json())
        return file


def load(file: Path) -> Run:
    try:
        saved = json.loads(file.read_bytes())
        if (found := saved.pop("format_version")) not in (1, FORMAT_VERSION):
            raise ValueError(f"its format_version is {found!r}, and not 1 or {FORMAT_VERSION}")
        saved = format_1.migrated(saved) if found == 1 else saved
        for key, kind in ("timings", Timing), ("failures", Failure):
            saved[key] = {
                case: kind(**fields | {"subject": Subject(**fields["subject"])})
                for case, fields in saved[key].items()
            }
        return Run(**saved)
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


def add_to(file: Path, run: Run) -> None:
    """Adds the run's results to those in the file, which is whole even if the process is killed."""
    whole = load(file) if file.exists() else Run(run.hardware, run.versions, run.date)
    if (whole.hardware, whole.versions) != (run.hardware, run.versions):
        raise HistoryError(f"{file} is from other hardware or versions. Name another file.")
    for case, result in run.results.items():
        whole.record(case, result)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, whole.to_json().encode())
