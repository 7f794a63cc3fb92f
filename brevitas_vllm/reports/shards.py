"""Takes the reports of a run's shards together, as the report of the whole run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import RefusedError
from .folder import outdated_marker
from .schema import RECORD, SuiteReport, load, record_at
from .summary import MAIN_PACKAGES

# Shards that differ in any of these are of different runs.
_SAME: dict[str, Callable[[SuiteReport], object]] = {
    "numbers of shards": lambda report: report.shard and report.shard.count,
    "releases of brevitas-vllm": lambda report: report.suite,
    "options": lambda report: report.arguments,
    "versions of packages": lambda report: {
        name: version
        for name, version in report.versions.items()
        if name in MAIN_PACKAGES or "vllm" in name  # as a vendor's plugin has
    },
    "tests to divide": lambda report: report.shard and report.shard.selection,
}


def records_at(path: Path) -> list[Path]:
    """A report's record, or those in the subfolders of a folder that has none of its own."""
    own, others = record_at(path), sorted(path.glob(f"*/{RECORD}"))
    if not own.exists():
        return others or [own]
    if shard := next((record for record in others if load(record).shard), None):
        raise RefusedError(
            f"{path} has a report of its own, and a shard's in {shard.parent}. Remove whichever is "
            f"of an earlier run, or name {own}."
        )
    return [own]


def require_current(records: Sequence[Path]) -> None:
    for marker in map(outdated_marker, records):
        if marker.exists():
            raise RefusedError(
                f"The latest run into {marker.parent} ended without a report, as {marker.name} "
                "shows, so the report there is of an earlier run. Run it again."
            )


def _check_whole(shards: dict[Path, SuiteReport]) -> None:
    first, *others = shards
    by_index: dict[int, Path] = {}
    for file, report in shards.items():
        if report.shard is None:
            raise RefusedError(f"{file} is of a run without --shard. Name it alone.")
        if (earlier := by_index.setdefault(report.shard.index, file)) != file:
            raise RefusedError(f"{earlier} and {file} are both shard {report.shard}. Remove one.")
        count = report.shard.count
    for what, value_of in _SAME.items():
        if other := next(
            (x for x in others if value_of(shards[x]) != value_of(shards[first])), None
        ):
            raise RefusedError(
                f"{first} and {other} are of different runs: they have other {what}."
            )
    if len(by_index) < count:
        missing = next(index for index in range(1, count + 1) if index not in by_index)
        raise RefusedError(
            f"Shard {missing}/{count} has no report here. Run it, or add its report."
        )
    # A shard that started no engine has no platform.
    if len(platforms := {report.platform for report in shards.values()} - {None}) > 1:
        raise RefusedError(f"The shards ran on {' and on '.join(sorted(map(str, platforms)))}.")


def joined(records: Sequence[Path]) -> SuiteReport:
    shards = {record: load(record) for record in records}
    _check_whole(shards)
    reports = list(shards.values())
    whole = {
        "shard": None,
        "date": min(report.date for report in reports),
        "seconds": round(sum(report.seconds for report in reports), 1),
        "platform": next(filter(None, (report.platform for report in reports)), None),
        "finished": all(report.finished for report in reports),
        "stale": list(dict.fromkeys(line for report in reports for line in report.stale)),
        "tests": dict(sorted(pair for report in reports for pair in report.tests.items())),
        "engines": {name: x for report in reports for name, x in report.engines.items()},
    }
    return reports[0].model_copy(update=whole)


def load_run(path: Path) -> SuiteReport:
    """One report, or the shards in the subfolders of `path`."""
    records = records_at(path)
    return load(path) if records == [record_at(path)] else joined(records)
