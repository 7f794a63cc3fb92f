"""Times each case in turn with its float counterpart, and saves or compares the run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median
from time import sleep

import pytest
import torch

from brevitas_vllm.numerics.cublas import sum_in_float32

from . import changes, history, layers, machine, tables
from .checks import WrongError
from .history import Failure, Run, Subject, Timing
from .models import MODELS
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
    if config.getoption("dist", "no") != "no":
        # pytest-benchmark would time nothing, and every case would pass.
        raise pytest.UsageError("Leave out -n: cases that run side by side slow each other down.")
    hardware, option, before = machine.hardware(), config.option, None
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    run = Run(hardware, machine.versions(), now)
    try:
        if option.compare or option.against:
            before = history.baseline(hardware, option.history, option.against)
        if option.record:
            history.add_to(option.record, run)
    except history.HistoryError as error:
        raise pytest.UsageError(str(error)) from None
    config.stash[_SESSION] = _Session(run, before)
    if option.kernels:
        option.markexpr = "kernels"
    # Hide pytest-benchmark's table. We print our own, which compares each case with the float
    # layer.
    option.benchmark_quiet = True


def _case(item: pytest.Item) -> str:
    return item.name.removeprefix("test_")


def _subject(item: pytest.Function, kernel: str | None, chosen: bool | None) -> Subject:
    """A test's parameters `scheme`, `shape` and `tokens` have fields of their own."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    settings = {key: value for key, value in given.items() if isinstance(value, str | int)}
    own = {key: settings.pop(key, None) for key in ("scheme", "shape", "tokens")}
    settings.pop("kernel", None)
    kind = item.originalname.removeprefix("test_")
    return Subject(kind, **own, settings=settings, kernel=kernel, chosen=chosen)


def _record(item: pytest.Item, result: Timing | Failure) -> None:
    run = item.config.stash[_SESSION].run
    run.record(_case(item), result)
    if file := item.config.option.record:
        history.add_to(file, run)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Engines come last, a model at a time, since those of all models would not fit in memory."""

    def model(item: pytest.Function) -> int:
        has_engines = "engines" in item.fixturenames
        return list(MODELS).index(item.callspec.params["shape"]) if has_engines else -1

    items.sort(key=model)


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

    def time(
        call: Callable[[], object],
        float_call: Callable[[], object],
        *,
        work: tuple[int, int] | None = None,
        calls: int = 1,
        kernel: str | None = None,
        chosen: bool | None = None,
        **described,
    ) -> None:
        subject = _subject(request.node, kernel, chosen)

        def timing(own: list[float], floats: list[float]) -> Timing:
            return Timing(subject, _rounded(own, calls), _rounded(floats, calls), **described)

        rounds = int(_SECONDS_PER_CASE / (machine.seconds(float_call) + machine.seconds(call)))
        rounds = min(max(rounds, _FEWEST_ROUNDS if described["ours"] else 2), _MOST_ROUNDS)
        floats: list[float] = []
        benchmark.pedantic(
            call, setup=lambda: floats.append(machine.seconds(float_call)), rounds=rounds
        )
        if not benchmark.stats:  # under --benchmark-disable
            return
        result = timing(benchmark.stats.stats.data, floats)
        # Only a case that can fail the run is worth a pause.
        pauses = _SECONDS_BEFORE_RETRIES[: None if result.ours or chosen else int(bool(kernel))]
        for pause in pauses:
            if before and changes.slowdown(before, result) > changes.LARGE:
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
        _record(request.node, result)

    return time


@pytest.fixture
def timed_elsewhere(request):
    """A function that records a peer which has timed itself, as another program does."""

    def record(seconds: list[float], float_seconds: list[float], *, float_dtype: str) -> None:
        both = _rounded(seconds, 1), _rounded(float_seconds, 1)
        _record(request.node, Timing(_subject(request.node, None, None), *both, float_dtype, False))

    return record


@pytest.fixture
def beside_float(timed, before):
    """Like `timed`, for calls that a CUDA graph can capture.

    `float_call` gives the counterpart for a key of `machine.FLOATS`, and `fastest` the best key.
    """

    def time(call, float_call, *, fastest=None, calls=machine.CALLS, **described):
        # Keep the baseline's float dtype. Where bf16 and fp32 nearly tie, a switch between them
        # would look like a change in our kernel's speed.
        name = before.float_dtype if before else fastest or machine.fastest_float(float_call)
        both = (machine.finished(each, calls) for each in (call, float_call(name)))
        timed(*both, calls=calls, float_dtype=name, **described)

    return time


@pytest.fixture
def kernel_row(request, beside_float, shape, tokens):
    """Checks and times a linear layer, which `prepare` builds for an input.

    A kernel that is wrong or cannot run is recorded as such. It fails the run if it `must_work`.
    """

    def row(prepare, *, kernel, chosen, must_work, **described):
        x = layers.random_input(shape, tokens)
        try:
            checked = prepare(x)
            machine.finished(checked.call)  # An engine needs to capture it in a CUDA graph too.
        except Exception as error:
            subject, is_wrong = (
                _subject(request.node, kernel, chosen),
                isinstance(error, WrongError),
            )
            verdict = ("wrong", error.share) if is_wrong else ("cannot run", None)
            _record(request.node, failure := Failure(subject, *verdict, str(error) or repr(error)))
            if must_work:
                raise
            pytest.skip(f"{failure.verdict}: {failure.reason}")
        beside_float(
            checked.call,
            partial(layers.float_call, shape, x),
            fastest=layers.fastest_float(shape, tokens),
            work=(checked.size, x.numel() * layers.ALL_SHAPES[shape][0]),
            kernel=kernel,
            chosen=chosen,
            error_share=checked.error_share,
            departure=checked.departure,
            **described,
        )

    return row


def pytest_sessionfinish(session: pytest.Session) -> None:
    state, option = session.config.stash[_SESSION], session.config.option
    if state.baseline and not option.collectonly:
        found = list(changes.changes(state.baseline, state.run, state.deselected))
        state.lines += map(str, found)
        regressed = any(change.is_regression for change in found)
        compared = state.baseline.timings.keys() & state.run.results.keys()
        if not regressed:
            nothing = "Nothing was compared: no case is in both runs."
            state.lines.append("No regression." if compared else nothing)
        if (regressed or not compared) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
    # Do not save a partial or failed run: as the baseline, it would hide its missing or slow cases
    # from later comparisons.
    is_part = state.deselected or not all(Path(given).is_dir() for given in session.config.args)
    if option.save and (is_part or session.exitstatus != pytest.ExitCode.OK):
        state.lines.append("Not saved, since the run is partial or has failed.")
    elif option.save and state.run.timings:
        state.lines.append(f"Saved {state.run.save(option.history)}")


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    state = config.stash[_SESSION]
    speeds = [] if config.option.kernels else list(tables.speeds(state.run))
    sections = {
        f"median time, and speed over float, on {state.run.hardware}": speeds,
        f"kernels on {state.run.hardware}": list(tables.kernels(state.run)),
        "history": state.lines,
    }
    for title, lines in sections.items():
        if lines:
            terminalreporter.section(title)
        for line in lines:
            terminalreporter.line(line)
