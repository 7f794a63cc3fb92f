"""The device that a user names, and the errors that it can give."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import RefusedError


def usable_device(name: str | None) -> torch.device:
    """Without a name, this is the accelerator if there is one, and otherwise the CPU."""
    found = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        probe = torch.zeros(1, device=name or found)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise RefusedError(f"--device {name or found}: torch cannot use it: {cause}") from None
    return probe.device


@contextmanager
def naming_lack_of_memory(way_out: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RefusedError(f"The device ran out of memory. {way_out}\n{error}") from None
