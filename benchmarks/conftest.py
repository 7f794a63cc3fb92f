"""One thread for every case, and the closing table of speed ratios."""

import pytest
import torch

from .layers import FLOATS

# Median seconds, by layer size, then label, then tokens.
_MEDIANS = pytest.StashKey[dict[int, dict[str, dict[int, float]]]]()


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.inference_mode():
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def timed(benchmark, pytestconfig, size, tokens):
    def time(label, call):
        benchmark.group = f"{size} x {size}, tokens: {tokens}"
        benchmark(call)
        if benchmark.stats:  # None under --benchmark-disable
            medians = pytestconfig.stash.setdefault(_MEDIANS, {}).setdefault(size, {})
            medians.setdefault(label, {})[tokens] = benchmark.stats.stats.median

    return time


def _cell(medians, label, tokens):
    seconds = medians[label].get(tokens)
    if seconds is None:
        return ""
    floats = (medians.get(name, {}).get(tokens) for name in FLOATS)
    ratios = "".join(f"{other / seconds:7.2f}x" if other else " " * 8 for other in floats)
    return f"{seconds * 1e3:.3f}{ratios}"


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    for size, medians in config.stash.get(_MEDIANS, {}).items():
        terminalreporter.section(f"{size} x {size}: median ms, speed over {' and '.join(FLOATS)}")
        counts = sorted({tokens for row in medians.values() for tokens in row})
        table = {"tokens": counts}
        table |= {label: [_cell(medians, label, tokens) for tokens in counts] for label in medians}
        for label, cells in table.items():
            terminalreporter.line(f"{label:20}" + "".join(f"{cell:>26}" for cell in cells))
