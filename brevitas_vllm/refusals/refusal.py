"""One row of the table of refusals, and the error that it becomes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..errors import RefusedError
from .facts import LayerFacts

When = Literal["export", "convert", "load", "verify"]


@dataclass(frozen=True)
class Refusal:
    what: str  # for the docs
    cause: str  # for the message; it is a template for `str.format`
    way_out: str
    when: tuple[When, ...]
    # `check_layer` applies this rule. A row without one is raised by the code that meets the case.
    applies: Callable[[LayerFacts], object] | None = None
    key: str | None = None  # `REFUSALS` fills this in

    def message(self, where: str, **details: object) -> str:
        return f"{where}: {self.cause.format(**details)}. {self.way_out}."

    def error(self, where: str, **details: object) -> RefusedError:
        return RefusedError(self.message(where, **details), self.key)
