"""Times each case in turn with its float counterpart, and saves or compares the run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from time import sleep

import pytest
import torch

from brevitas_vllm.numerics.bounds import sum_in_float32

from . import history, machine
from .cases import ENOUGH_BANDWIDTH
from .history import Run, Timing
from .options import OPTIONS

# A case that seems slower is timed again: a busy moment can look the same, and it takes more rounds
# to be sure against a baseline that has one disturbed round.
_SECONDS_BEFORE_RETRIES, _RETRY_ROUNDS = (0, 3, 10), 15
_SECONDS_PER_CASE, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.5, 5, 31


@dataclass
class _Session:
    run: Run
    baseline: Run | None
    deselected: set[str] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)


_SESSION = pytest.StashKey[_Session]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("history")
    for flag, settings in OPTIONS.items():
        group.addoption(flag, **settings)


def pytest_configure(config: pytest.Config) -> None:
    hardware, option, before = machine.hardware(), config.option, None
    if option.compare or option.against:
        try:
            before = history.baseline(hardware, option.history, option.against)
        except history.HistoryError as error:
            raise pytest.UsageError(str(error)) from None
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    config.stash[_SESSION] = _Session(Run(hardware, machine.versions(), now), before)
    # Hide pytest-benchmark's table. We print our own, which compares each case with the float
    # layer.
    option.benchmark_quiet = True


def _case(item: pytest.Item) -> str:
    return item.name.removeprefix("test_")


def pytest_deselected(items: list[pytest.Item]) -> None:
    for item in items:
        item.config.stash[_SESSION].deselected.add(_case(item))


@pytest.fixture(scope="session", autouse=True)
def _on_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sum_in_float32()
    with torch.no_grad():
        yield


def _rounded(values: list[float], calls: int) -> list[float]:
    return [float(f"{value / calls:.4g}") for value in values]


@pytest.fixture
def before(request) -> Timing | None:
    """This case's timing in the baseline run, if there is one."""
    baseline = request.config.stash[_SESSION].baseline
    return baseline and baseline.timings.get(_case(request.node))


@pytest.fixture
def timed(benchmark, request, before):
    """A function that times a call and its float counterpart in alternating rounds.

    `work` is the bytes that one call reads and the multiply-adds that it does.
    """
    session, case = request.config.stash[_SESSION], _case(request.node)

    def time(
        call: Callable[[], object],
        float_call: Callable[[], object],
        *,
        work: tuple[int, int] | None = None,
        calls: int = 1,
        **described,
    ) -> None:
        def timing(own: list[float], floats: list[float]) -> Timing:
            return Timing(_rounded(own, calls), _rounded(floats, calls), **described)

        rounds = int(_SECONDS_PER_CASE / (machine.seconds(float_call) + machine.seconds(call)))
        rounds = min(max(rounds, _FEWEST_ROUNDS if described["ours"] else 2), _MOST_ROUNDS)
        floats: list[float] = []
        benchmark.pedantic(
            call, setup=lambda: floats.append(machine.seconds(float_call)), rounds=rounds
        )
        if not benchmark.stats:  # under --benchmark-disable
            return
        result = timing(benchmark.stats.stats.data, floats)
        for pause in _SECONDS_BEFORE_RETRIES:
            if before and result.ours and history.slowdown(before, result) > history.LARGE:
                sleep(pause)
                pairs = [
                    (machine.seconds(float_call), machine.seconds(call))
                    for _ in range(max(rounds, _RETRY_ROUNDS))
                ]
                result = timing([own for _, own in pairs], [theirs for theirs, _ in pairs])
        if work:
            limits = machine.bandwidth(), machine.peak_products()
            shares = [
                round(n / median(result.seconds) / most, 3)
                for n, most in zip(work, limits, strict=True)
            ]
            result = replace(result, bandwidth_share=shares[0], compute_share=shares[1])
        session.run.timings[case] = result

    return time


def pytest_sessionfinish(session: pytest.Session) -> None:
    state, option = session.config.stash[_SESSION], session.config.option
    if state.baseline and not option.collectonly:
        found = history.regressions(state.baseline, state.run, state.deselected)
        compared = state.baseline.timings.keys() & state.run.timings.keys()
        verdict = "No regression." if compared else "Nothing was compared: no case is in both runs."
        state.lines += [f"REGRESSION: {line}" for line in found] or [verdict]
        if (found or not compared) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
    # Do not save a partial or failed run: as the baseline, it would hide its missing or slow cases
    # from later comparisons.
    partial = state.deselected or not all(Path(given).is_dir() for given in session.config.args)
    if option.save and (partial or session.exitstatus != pytest.ExitCode.OK):
        state.lines.append("Not saved, since the run is partial or has failed.")
    elif option.save and state.run.timings:
        state.lines.append(f"Saved {state.run.save(option.history)}")


def _row(case: str, timing: Timing, timings: dict[str, Timing]) -> str:
    shares = {"bandwidth": timing.bandwidth_share or 0, "float peak": timing.compute_share or 0}
    limit = max(shares, key=shares.__getitem__)
    cells = (
        f"{case:42}{median(timing.seconds) * 1e3:10.3f} ms{timing.speed:7.2f}x {timing.float_dtype}"
    )
    cells += f"{shares[limit]:6.0%} of {limit:10}" if shares[limit] else " " * 20
    if case.startswith("invariant") and (usual := timings.get(case.replace("invariant", "kernel"))):
        return f"{cells}  {usual.speed / timing.speed:.2f} times as long as by default"
    if timing.target is None:
        return cells
    met = timing.speed >= timing.target or (
        case.endswith("-1]") and shares["bandwidth"] >= ENOUGH_BANDWIDTH
    )
    return f"{cells}  target {timing.target:g}: {'met' if met else 'MISSED'}"


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    state = config.stash[_SESSION]
    terminalreporter.section(f"median time, and speed over float, on {state.run.hardware}")
    timings = state.run.timings
    for line in (*(_row(*item, timings) for item in timings.items()), *state.lines):
        terminalreporter.line(line)
