"""Ways to write into a folder that also holds the user's files."""

import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path


def keep_aside(file: Path, place: Path) -> None:
    """Moves a file of the user's next to `place`, which a file of ours needs, and says so."""
    names = (f"{place.name}.kept" + f"-{number}" * (number > 1) for number in count(1))
    kept = next(path for path in map(place.with_name, names) if not os.path.lexists(path))
    file.rename(kept)
    warnings.warn(
        f"{place} may be your own file, or one that you had edited. It is now {kept.name}.",
        stacklevel=2,
    )


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `file` only on success."""
    partial = file.with_name(f".{file.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(file: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, even after the machine has gone down."""
    with replacing(file) as partial:
        partial.write_bytes(content)
