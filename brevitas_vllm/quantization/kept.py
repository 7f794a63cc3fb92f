"""`quantize --keep-float`: the layers that the user wants left in float."""

from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..errors import RefusedError


def kept_in_float(model: Any, patterns: Sequence[str]) -> list[str]:
    """The paths of the linear layers that match. A pattern that matches none is likely a typo."""
    paths = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    kept = []
    for pattern in patterns:
        if not (matched := [path for path in paths if fnmatchcase(path, pattern)]):
            closest = get_close_matches(pattern, paths, n=1, cutoff=0)[0]
            raise RefusedError(
                f"--keep-float {pattern}: the model has no such linear layer. Give a whole name "
                f"such as {closest}, or a pattern with * in it."
            )
        kept += matched
    return kept
