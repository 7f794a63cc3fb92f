"""What the sweep found, and the file from which it resumes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from pydantic import TypeAdapter

from brevitas_vllm.utils.user_files import write_whole


class Outcome(StrEnum):
    """From the best to the worst."""

    PASSED = "passed"
    REFUSED = "refused"
    FAILS_IN_FLOAT = "fails in float too"
    NOT_BUILT = "cannot be built"
    CRASHED = "crashed"
    WRONG = "served wrongly"


# These are faults of this project.
FAULTS = Outcome.CRASHED, Outcome.WRONG


@dataclass(frozen=True)
class PresetRun:
    preset: str
    tp: int
    outcome: Outcome
    cause: str = ""


@dataclass(frozen=True)
class Result:
    """A type has the outcome and the cause of its worst run."""

    outcome: Outcome
    cause: str = ""
    runs: tuple[PresetRun, ...] = ()
    quantized_share: float | None = None  # of the elements of the decoder's weight matrices
    seconds: int = 0


@dataclass(frozen=True)
class Results:
    # The versions of the packages and the platform's name. A result holds only under these.
    setting: Mapping[str, str]
    types: dict[str, Result] = field(default_factory=dict)


_FILE = TypeAdapter(Results)


def worst(runs: Iterable[PresetRun]) -> PresetRun:
    return max(runs, key=lambda run: list(Outcome).index(run.outcome))


def load(file: Path) -> Results:
    return _FILE.validate_json(file.read_bytes())


def save(results: Results, file: Path) -> None:
    """A run that is killed leaves the old file or the new one, and never part of one."""
    ordered = Results(results.setting, dict(sorted(results.types.items())))
    write_whole(file, _FILE.dump_json(ordered, indent=1) + b"\n")


def resumed(file: Path, setting: Mapping[str, str], types: Iterable[str]) -> Results:
    """The stored results that still hold."""
    stored = load(file) if file.exists() else Results(setting)
    kept = stored.types if stored.setting == setting else {}
    return Results(setting, {name: kept[name] for name in types if name in kept})


def pending(results: Results, types: Iterable[str], *, again: bool) -> list[str]:
    done = {n for n, each in results.types.items() if each.outcome == Outcome.PASSED or not again}
    return [name for name in types if name not in done]
