"""`brevitas-vllm inspect`."""

import argparse
import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..departures import DEPARTURES
from ..errors import RefusedError
from ..utils.folding import folded
from ..utils.printing import print_lines
from ..utils.secrets import without_secrets
from ..utils.text import aligned, printable

if TYPE_CHECKING:
    from ..checkpoint.provenance import Provenance


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="show a checkpoint's schemes, size and TP sizes")
    parser.add_argument("checkpoint", metavar="DIR", help="a folder, or a name on Hugging Face")
    parser.add_argument("--revision", help="of a checkpoint on Hugging Face")
    parser.add_argument("--json", action="store_true", help="for programs, with every layer")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..checkpoint.float_share import float_share
    from ..checkpoint.headers import CheckpointHeaders
    from ..checkpoint.hub import is_hub_name
    from ..checkpoint.inspection import inspect
    from ..checkpoint.remote_headers import opened_headers

    is_here = not is_hub_name(options.checkpoint)
    with opened_headers(options.checkpoint, options.revision) as checkpoint:
        if isinstance(checkpoint, CheckpointHeaders):
            summary = inspect(checkpoint, has_files=is_here)
            made = _provenance(checkpoint.folder)
            summary["provenance"] = made and json.loads(made.model_dump_json())
            text = [*lines(summary, made.lines() if made else ()), ""]
            text += float_share(checkpoint).lines()
        else:
            from ..checkpoint.method_inspection import inspect_method

            summary = inspect_method(checkpoint, has_values=is_here)
            text = list(_method_lines(summary))
    if options.json:
        # Hiding a secret in the finished text could break the JSON.
        print(json.dumps(without_secrets(summary), indent=2))
    else:
        print_lines(text)
    return 0


def _provenance(folder: Path) -> "Provenance | None":
    """A checkpoint serves without this record, so a damaged one does not hide all the rest."""
    from ..checkpoint.provenance import read_provenance

    try:
        return read_provenance(folder, "How the checkpoint was made is not shown.")
    except RefusedError as error:
        warnings.warn(printable(str(error)), stacklevel=1)
        return None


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


def _by_scheme(layers: Mapping[str, Any]) -> dict[str, list[str]]:
    schemes = defaultdict(list)
    for name, layer in layers.items():
        schemes[layer["scheme"]].append(name)
    return schemes


def _departure_lines(name: str, errors: Mapping[str, float]) -> Iterator[str]:
    row = DEPARTURES[name]
    yield f"  {name}: vLLM {row.what}."
    if errors:
        worst = max(errors, key=errors.__getitem__)
        yield f"    {len(errors)} layers. The largest error is about {errors[worst]:.1%}: {worst}."
    if row.avoid:
        yield f"    To avoid it, {row.avoid}."


def _method_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    yield "Model: {model_type} in {dtype}, quantized with {method}".format_map(summary)
    yield f"Size: {_megabytes(summary['bytes'])}"
    if summary["fp8_cache"]:
        yield "The KV cache is FP8."
    for scheme, names in _by_scheme(summary["layers"]).items():
        yield from ["", f"{scheme}:", *(f"  {each}" for each in folded(names))]
    yield ""
    if (departures := summary["departures"]) is None:
        yield "Its scales tell which departures it is open to. Download it to see those."
        return
    yield "Departures that it is open to:" + " none" * (not departures)
    for name, errors in departures.items():
        yield from _departure_lines(name, errors)


def lines(summary: Mapping[str, Any], made: Iterable[str] = ()) -> Iterator[str]:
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
    yield from made
    for scheme, names in _by_scheme(layers).items():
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
