"""The layers that stay in float, because the user asks for it or because they must."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..errors import RefusedError
from ..utils.folding import folded
from ..utils.printing import print_lines
from .linears import linear_names
from .unservable import unservable_layers


def kept_in_float(model: Any, patterns: Sequence[str]) -> list[str]:
    """The paths of the linear layers that match. A pattern that matches none is likely a typo."""
    paths = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    kept = set()
    for pattern in patterns:
        if not (matched := [path for path in paths if fnmatchcase(path, pattern)]):
            closest = get_close_matches(pattern, paths, n=1, cutoff=0)[0]
            raise RefusedError(
                f"--keep-float {pattern}: the model has no such linear layer. Give a whole name "
                f"such as {closest}, or a pattern with * in it."
            )
        kept.update(matched)
    return [path for path in paths if path in kept]


def kept_by_a_preset(model: Any, patterns: Sequence[str] = ()) -> list[str]:
    """Adds the layers that could not be served if they were quantized, and says why."""
    asked = set(kept_in_float(model, patterns))
    names = [name for name in linear_names(model) if name not in asked]
    unservable, by_reason = unservable_layers(model, names), defaultdict(list)
    for name, why in unservable.items():
        by_reason[why].append(name)
    if names and len(unservable) == len(names):
        raise RefusedError(
            f"No linear layer of this model can be served quantized. For {names[0]}, "
            f"{unservable[names[0]]}. Use another model."
        )
    for why, own in by_reason.items():
        lines = f"Leaving each of these in float, since {why}:", *(f"  {x}" for x in folded(own))
        print_lines(lines, sys.stderr)
    return [path for path, _ in model.named_modules() if path in asked or path in unservable]
