"""`brevitas-vllm inspect`: what a checkpoint holds, from its headers alone. It imports no torch."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from .format.files import Header
from .format.listing import Listing
from .format.schema import BATCH_WARNING, Layer
from .format.splitting import tp_sizes
from .names import expert_of
from .text import aligned

_BYTES = {"uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4}
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def _bytes(header: Header) -> int:
    # safetensors' own names, such as I64, have the bits in them.
    bits = re.search(r"\d+", header.dtype)
    return header.size * _BYTES.get(header.dtype, int(bits[0]) // 8 if bits else 1)


def _layer(listing: Listing, layer: Layer) -> dict[str, Any]:
    """Its bits count all that stands in for the weight, such as scales, but no bias."""
    headers = dict.fromkeys(layer.extra_shapes(), listing.extra_headers)
    headers |= dict.fromkeys(layer.row_shapes().keys() - {"bias", "added_bias"}, listing.headers)
    size = sum(_bytes(found[f"{layer.name}.{suffix}"]) for suffix, found in headers.items())
    return {
        "scheme": str(layer.scheme),
        "quantized_weight": layer.scheme.weight is not None,
        "rows": layer.rows,
        "columns": layer.columns,
        "bytes": size,
        "bits_per_weight": round(8 * size / (layer.rows * layer.columns), 3),
    }


def _bits(layers: Iterable[Mapping[str, Any]]) -> float | None:
    sizes = [(layer["bytes"], layer["rows"] * layer["columns"]) for layer in layers]
    return round(8 * sum(s for s, _ in sizes) / sum(n for _, n in sizes), 3) if sizes else None


def inspect(folder: Path) -> dict[str, Any]:
    listing = Listing(folder)
    manifest, config = listing.manifest, listing.config
    layers = {name: _layer(listing, layer) for name, layer in listing.layers.items()}
    floats = {name: listing.headers[name] for name in listing.float_names()}
    parameters = sum(header.size for header in floats.values())
    parameters += sum(x.rows * (x.columns + (x.bias == "model")) for x in listing.layers.values())
    files = {header.file for header in (listing.headers | listing.extra_headers).values()}
    has_experts = any(expert_of(name) is not None for name in listing.headers)
    return {
        "format_version": manifest.format_version,
        "model_type": manifest.model_type,
        "dtype": manifest.dtype,
        "converted": manifest.origin == "converted",
        "parameters": parameters,
        "bytes": sum(file.stat().st_size for file in files),
        "bytes_in_bf16": 2 * parameters,
        "bits_per_weight": _bits(x for x in layers.values() if x["quantized_weight"]),
        "tp_sizes": tp_sizes(listing),
        "expert_parallel_sizes": tp_sizes(listing, split_experts=False) if has_experts else None,
        "depends_on_batch": manifest.depends_on_batch,
        "tied_head": bool(config.get("tie_word_embeddings")),
        "layers": layers,
        "float_tensors": {
            name: {"shape": list(header.shape), "dtype": header.dtype, "bytes": _bytes(header)}
            for name, header in floats.items()
        },
    }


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


def lines(found: Mapping[str, Any]) -> Iterator[str]:
    layers, floats = found["layers"], found["float_tensors"]
    origin = ", converted from Brevitas' own export" * found["converted"]
    yield "Model: {model_type} in {dtype}, {parameters:,} parameters".format_map(found) + origin
    size, whole = found["bytes"], found["bytes_in_bf16"]
    yield f"Size: {_megabytes(size)}, {size / (whole or 1):.0%} of {_megabytes(whole)} in bf16"
    if bits := found["bits_per_weight"]:
        yield f"Bits per quantized weight, with its scales: {bits:.2f}"
    yield f"TP sizes that fit: {', '.join(map(str, found['tp_sizes']))}"
    if sizes := found["expert_parallel_sizes"]:
        yield f"With --enable-expert-parallel: {', '.join(map(str, sizes))}"
    if found["depends_on_batch"]:
        yield BATCH_WARNING
    schemes = defaultdict(list)
    for name, layer in layers.items():
        schemes[layer["scheme"]].append(name)
    for scheme, names in schemes.items():
        yield from ["", f"{scheme}:"]
        groups = _folded(names).items()
        yield from _table([(k, f"{_bits(map(layers.get, own)):.2f} bits") for k, own in groups])
    yield from ["", "In float:"]
    rows = [
        (name, _megabytes(sum(floats[each]["bytes"] for each in own)))
        for name, own in _folded(floats).items()
    ]
    yield from _table(rows + [("the head", "tied to the embedding")] * found["tied_head"])
