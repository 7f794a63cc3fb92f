"""Whether a user's checkpoint is still the model that Brevitas evaluated, before any engine runs.

Lockstep cannot tell, because a rebuilt reference reads the same files as the engine.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ..checkpoint.float_checkpoint import FloatCheckpoint
from ..checkpoint.reader import Checkpoint
from ..departures import DEPARTURES
from ..engines.front_end import FrontEnd
from ..errors import RefusedError

CONFIG = "config"


@dataclass(frozen=True)
class Preflight:
    problems: Sequence[str] = ()  # These fail the verdict.
    notes: Sequence[str] = ()


def accepted(names: Iterable[str] | str) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := chosen - {CONFIG, *DEPARTURES}:
        known = ", ".join([CONFIG, *DEPARTURES])
        raise RefusedError(f"There is nothing named {min(unknown)!r} to accept, only {known}.")
    return chosen


def preflight(
    checkpoint: Checkpoint | FloatCheckpoint,
    accept: Collection[str],
    front_end: FrontEnd | None = None,
) -> Preflight:
    """`front_end` is None where the tokenizer is a running server's."""
    front_end = front_end or FrontEnd()
    edits = [*checkpoint.edits(), *filter(None, [front_end.edit])]
    notes = [*checkpoint.unchecked(), *filter(None, [front_end.note])]
    if not edits:
        return Preflight([], notes)
    if CONFIG in accept:
        return Preflight([], [*notes, f"These edits were accepted: {', '.join(edits)}."])
    problem = (
        f"The model was evaluated without these edits: {', '.join(edits)}. Undo them, or pass "
        f"--accept {CONFIG} to verify the edited model."
    )
    return Preflight([problem], notes)
