"""`brevitas-vllm inspect`."""

import argparse
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from ..utils.text import aligned
from .output import print_lines

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="show a checkpoint's schemes, size and TP sizes")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--json", action="store_true", help="for programs, with every layer")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..checkpoint.inspection import inspect

    summary = inspect(options.folder)
    print_lines(json.dumps(summary, indent=2).split("\n") if options.json else lines(summary))
    return 0


def _ranges(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)
    return text if text.isdecimal() else f"{{{text}}}"


def _folded(names: Iterable[str]) -> dict[str, list[str]]:
    """Names that differ only in the numbers of blocks and experts, as one with ranges."""
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in names:
        alike[tuple(_NUMBER.split(name))].append(name)
    folded: dict[str, list[str]] = {}
    for parts, group in alike.items():
        places = [set(map(int, at)) for at in zip(*map(_NUMBER.findall, group), strict=True)]
        # Ranges must not name a layer that is not in the group.
        if math.prod(map(len, places)) == len(group):
            pairs = zip(parts, [*map(_ranges, places), ""], strict=True)
            folded["".join(map("".join, pairs))] = group
        else:
            folded |= {name: [name] for name in group}
    return folded


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.{1 if size >= 1e5 else 3}f} MB"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"  {line}" for line in aligned(rows)]


def lines(summary: Mapping[str, Any]) -> Iterator[str]:
    from ..checkpoint.inspection import bits_per_weight
    from ..checkpoint.schema import BATCH_WARNING

    layers, floats = summary["layers"], summary["float_tensors"]
    origin = ", converted from Brevitas' own export" * summary["converted"]
    yield "Model: {model_type} in {dtype}, {parameters:,} parameters".format_map(summary) + origin
    size, whole = summary["bytes"], summary["bytes_in_bf16"]
    yield f"Size: {_megabytes(size)}, {size / (whole or 1):.0%} of {_megabytes(whole)} in bf16"
    if bits := summary["bits_per_weight"]:
        yield f"Bits per quantized weight, with its scales: {bits:.2f}"
    yield f"TP sizes that fit: {', '.join(map(str, summary['tp_sizes']))}"
    if sizes := summary["expert_parallel_sizes"]:
        yield f"With --enable-expert-parallel: {', '.join(map(str, sizes))}"
    if summary["depends_on_batch"]:
        yield BATCH_WARNING
    schemes = defaultdict(list)
    for name, layer in layers.items():
        schemes[layer["scheme"]].append(name)
    for scheme, names in schemes.items():
        yield from ["", f"{scheme}:"]
        groups = _folded(names).items()
        yield from _table(
            [(k, f"{bits_per_weight(map(layers.get, own)):.2f} bits") for k, own in groups]
        )
    yield from ["", "In float:"]
    rows = [
        (name, _megabytes(sum(floats[each]["bytes"] for each in own)))
        for name, own in _folded(floats).items()
    ]
    yield from _table(rows + [("the head", "tied to the embedding")] * summary["tied_head"])
