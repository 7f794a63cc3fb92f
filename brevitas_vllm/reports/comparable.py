"""Whether two reports are of the same thing, without which no difference says anything."""

from collections.abc import Iterator

from .schema import EngineSummary, MatrixCell, SuiteReport

# The table of the cases that run a user's checkpoint.
_OWN = "checkpoint"


def _is_of_verify(report: SuiteReport) -> bool:
    return report.arguments[:1] == ["verify"]


def _own_cases(report: SuiteReport) -> dict[str, MatrixCell]:
    places = (result.place for result in report.tests.values())
    return {place.engine: place for place in places if place and place.table == _OWN}


def _own_engines(
    old: SuiteReport, new: SuiteReport
) -> Iterator[tuple[str, EngineSummary, EngineSummary]]:
    """Each pair of engines on a user's checkpoint whose tests have the same names."""
    if _is_of_verify(old) and _is_of_verify(new):
        for before, after in zip(old.engines.values(), new.engines.values(), strict=False):
            yield "the checkpoint", before, after
        return
    for name in sorted(_own_cases(old).keys() & old.engines.keys() & new.engines.keys()):
        yield f"the checkpoint of {name}", old.engines[name], new.engines[name]


def _given(report: SuiteReport) -> list[str]:
    """The paths of the checkpoint and its adapters, in a report of `verify`."""
    adapters = [word for word in report.arguments if word.startswith("--lora=")]
    return [word.rstrip("/").removeprefix("./") for word in (*report.arguments[1:2], *adapters)]


def _other_checkpoints(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    for what, before, after in _own_engines(old, new):
        if before.checkpoint and after.checkpoint:
            if before.checkpoint != after.checkpoint:
                yield f"{what} has other weights or another config"
            elif before.adapters != after.adapters:
                yield f"{what} was served with other adapters"
        # An earlier release recorded no digest, and so only these can tell.
        elif before.kernels.keys() != after.kernels.keys():
            yield f"{what} has other schemes"
        elif _is_of_verify(old) and _given(old) != _given(new):
            was, now = (" ".join(_given(report)) for report in (old, new))
            yield f"the old one is of {was} and the new one of {now}, and one has no digest"


def _blocks(report: SuiteReport) -> list[str]:
    return [word for word in report.arguments if word.startswith("--blocks=")]


def obstacles(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    if _is_of_verify(old) != _is_of_verify(new):
        yield "one is from `verify`, and the other from `conformance`"
        return
    if old.shard != new.shard:
        yield "one is a single shard, where a folder with the reports of all shards is needed"
    yield from _other_checkpoints(old, new)
    if _blocks(old) != _blocks(new):
        yield "they are of different blocks of the checkpoint"
    if _is_of_verify(old) and old.engines.keys() != new.engines.keys():
        was, now = (", ".join(report.engines) for report in (old, new))
        yield f"the old one is of {was}, and the new one of {now}"
    if not old.finished:
        yield "the old run did not finish"
    elif len(old.having("skipped")) == len(old.tests):
        yield "the old run has no test that ran"


def assumptions(old: SuiteReport, new: SuiteReport) -> Iterator[str]:
    for what, before, after in _own_engines(old, new):
        if not (before.checkpoint and after.checkpoint):
            yield f"{what}: by its name and schemes, since an earlier release recorded no digest"
