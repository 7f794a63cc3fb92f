"""Shortens a list of layers' or tensors' names, with ranges such as `layers.{0-29}.mlp`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def _ranges(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)
    return text if text.isdecimal() else f"{{{text}}}"


def folded(names: Iterable[str]) -> dict[str, list[str]]:
    """Names that differ only in the numbers of blocks and experts, as one with ranges."""
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        alike[tuple(_NUMBER.split(name))].append(name)
    found: dict[str, list[str]] = {}
    for parts, group in alike.items():
        places = [set(map(int, at)) for at in zip(*map(_NUMBER.findall, group), strict=True)]
        # Ranges must not name a layer that is not in the group.
        if math.prod(map(len, places)) == len(group):
            pairs = zip(parts, [*map(_ranges, places), ""], strict=True)
            found["".join(map("".join, pairs))] = group
        else:
            found |= {name: [name] for name in group}
    return found
