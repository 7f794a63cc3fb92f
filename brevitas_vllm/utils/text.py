"""Text for a terminal."""

from collections.abc import Sequence


def printable(text: str, keep: str = "\n") -> str:
    """A name in a user's file could otherwise move the cursor, or hide a line."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
