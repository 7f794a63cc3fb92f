"""What the recorder of each kind of site works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from ...lockstep.recording import Recording
from ..job import FloatLayer


@dataclass(frozen=True)
class RankRecorder:
    """One rank's model, and the recording that is being made of it."""

    model: Any
    recording: Recording = field(default_factory=Recording)
    float_layers: Sequence[FloatLayer] = ()
    # In a compiled engine, hooks run only inside custom operators and outside the model's body.
    eager: bool = True
    # These run after the last request, and before the recording is sent.
    finishers: list[Callable[[], None]] = field(default_factory=list)

    def add(self, site: str, call: Any) -> None:
        self.recording.steps[-1].calls[site] = call


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make one object's method call `wrapper(method, *args, **kwargs)` in its place."""
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))
