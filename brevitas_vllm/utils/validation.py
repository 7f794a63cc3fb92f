"""pydantic's errors, as one line of a message."""

from pydantic import ValidationError


def first_problem(error: ValidationError, root: str = "") -> str:
    """As `root.key[2].other: what is wrong`. It leaves out the value, which may be a secret."""
    first = error.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    return f"{(root + ''.join(steps)).lstrip('.') or 'the top level'}: {first['msg']}"
