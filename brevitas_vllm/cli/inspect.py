"""`brevitas-vllm inspect`."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..utils.folding import folded
from ..utils.secrets import without_secrets
from ..utils.text import aligned
from .output import print_lines


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="show a checkpoint's schemes, size and TP sizes")
    parser.add_argument("checkpoint", metavar="DIR", help="a folder, or a name on Hugging Face")
    parser.add_argument("--revision", help="of a checkpoint on Hugging Face")
    parser.add_argument("--json", action="store_true", help="for programs, with every layer")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..checkpoint.float_share import float_share
    from ..checkpoint.hub import is_hub_name
    from ..checkpoint.inspection import inspect
    from ..checkpoint.remote_headers import opened_headers

    with opened_headers(options.checkpoint, options.revision) as checkpoint:
        summary = inspect(checkpoint, has_files=not is_hub_name(options.checkpoint))
    if options.json:
        # Hiding a secret in the finished text could break the JSON.
        print(json.dumps(without_secrets(summary), indent=2))
    else:
        print_lines([*lines(summary), "", *float_share(checkpoint).lines()])
    return 0


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.{1 if size >= 1e5 else 3}f} MB"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"  {line}" for line in aligned(rows)]


def _attention_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    schemes = defaultdict(list)
    for name, layer in summary["attention"].items():
        schemes[layer["scheme"], layer["fp8_cache"]].append(name)
    bits = 32 if summary["dtype"] == "float32" else 16
    caches = {
        True: "The KV cache is FP8, wherever the engine's probe shows that to be exact.",
        False: f"The KV cache stays {bits} bits wide; vLLM's takes only static e4m3 codes.",
    }
    for (scheme, is_fp8), names in schemes.items():
        yield from ["", f"Attention with {scheme}:"]
        yield from (f"  {line}" for line in (*folded(names), caches[is_fp8]))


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
    if not summary["has_digests"]:
        yield "It has no digests, so neither damage nor an edit would be found."
    if summary["edits"]:
        yield f"Edited since Brevitas evaluated it: {', '.join(summary['edits'])}"
    schemes = defaultdict(list)
    for name, layer in layers.items():
        schemes[layer["scheme"]].append(name)
    for scheme, names in schemes.items():
        yield from ["", f"{scheme}:"]
        groups = folded(names).items()
        yield from _table(
            [(k, f"{bits_per_weight(map(layers.get, own)):.2f} bits") for k, own in groups]
        )
    yield from _attention_lines(summary)
    yield from ["", "In float:"]
    rows = [
        (name, _megabytes(sum(floats[each]["bytes"] for each in own)))
        for name, own in folded(floats).items()
    ]
    yield from _table(rows + [("the head", "tied to the embedding")] * summary["tied_head"])
