"""Helpers for the property tests: their budget, edge-case values, and simulated TP ranks."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from torch import Tensor


@dataclass
class Budget:
    examples: int = 150
    seed: int = 0


# conftest.py fills this in from the command line, before any test is imported.
BUDGET = Budget()
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def limits(share: float = 1.0, at_least: int = 1, **more: Any) -> settings:
    examples = max(at_least, round(BUDGET.examples * share))
    unhurried = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
    return settings(max_examples=examples, database=None, print_blob=True, **unhurried, **more)


def fuzzed(share: float = 1.0, at_least: int = 1) -> Callable[[Any], Any]:
    """Run a property on this share of the budget, from the run's seed."""
    return lambda test: seed(BUDGET.seed)(limits(share, at_least)(test))


_AWKWARD = st.one_of(
    st.floats(-60000, 60000, width=32),  # outliers, up to the edge of float16
    st.integers(-512, 512).map(lambda n: n / 2),  # ties, and zero
    # Edges between binades, down to the subnormals of each dtype.
    st.builds(
        lambda exponent, near: near * 2.0**exponent,
        st.integers(-26, 15) | st.integers(-149, -120),
        st.sampled_from([1, -1, 1 - 2**-8, 2**-11 - 1, 1 - 2**-24, 1.5, -1.75]),
    ),
)


@dataclass(frozen=True)
class Values:
    """A matrix of any shape: seeded noise of some size and mean, with a few chosen values."""

    seed: int = 0
    size: float = 1.0
    mean: float = 0.0
    chosen: tuple[tuple[int, float], ...] = ()

    def tensor(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        noise = torch.randn(rows * columns, generator=torch.Generator().manual_seed(self.seed))
        values = (noise + self.mean) * self.size
        for at, value in self.chosen:
            values[at % len(values)] = value
        return values.view(rows, columns).to(dtype)


VALUES = st.builds(
    Values,
    st.integers(0, 1 << 16),
    st.sampled_from([1.0, 0.0, 1e-7, 3e-5, 0.01, 300.0]),
    st.sampled_from([0.0, 5.0, -5.0]),
    st.lists(st.tuples(st.integers(0, 511), _AWKWARD), max_size=12).map(tuple),
)


class _WaitingError(Exception):
    """This rank has reached a collective that the others have not."""


class Ranks:
    """Simulates the collectives of a tensor-parallel group in one process.

    Each rank runs in turn until it reaches a collective that is not complete. Once all ranks have
    contributed to it, they run again from the start, and this time get its result.
    """

    def __init__(self, world_size: int) -> None:
        self.world_size, self.rank_in_group = world_size, 0
        self.exchanges: list[list[Tensor]] = []  # what each rank put into each collective
        self.gathers: list[torch.Size] = []  # one rank's part of each gather
        self._next = 0

    def _exchange(self, mine: Tensor, gathered: bool) -> list[Tensor]:
        if self._next == len(self.exchanges):
            self.exchanges.append([])
            self.gathers += [mine.shape] * gathered
        parts = self.exchanges[self._next]
        if len(parts) < self.world_size:
            parts.append(mine.clone())
            raise _WaitingError
        self._next += 1
        return parts

    def all_gather(self, mine: Tensor, dim: int = -1) -> Tensor:
        parts = self._exchange(mine, gathered=True)
        assert {part.shape for part in parts} == {mine.shape}, "a real gather needs equal shapes"
        return torch.cat(parts, dim)

    def all_reduce(self, mine: Tensor) -> Tensor:
        first, *others = self._exchange(mine, gathered=False)
        return sum(others, first.clone())

    def each(self) -> Iterator[int]:
        for self.rank_in_group in range(self.world_size):  # noqa: B020
            yield self.rank_in_group

    def run(self, work: Callable[[int], Any]) -> list[Any]:
        self.exchanges, self.gathers = [], []
        while True:
            results = []
            for rank in self.each():
                self._next = 0
                with suppress(_WaitingError):
                    results.append(work(rank))
            if results:
                assert len(results) == self.world_size, "some ranks would wait for ever"
                return results
