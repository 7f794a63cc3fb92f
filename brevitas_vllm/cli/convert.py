"""`brevitas-vllm convert`."""

import argparse
import importlib.util
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from ..exporting.convert.options import ConvertOptions, add_arguments
from ..utils.printing import print_lines
from .options import add_output_options


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "convert", help="convert Brevitas' own vLLM export, or a checkpoint to compressed-tensors"
    )
    parser.add_argument(
        "folder",
        type=Path,
        metavar="FOLDER",
        help="Brevitas' own export; for compressed-tensors, also a checkpoint of brevitas-vllm",
    )
    parser.add_argument(
        "--to",
        choices=_TARGETS,
        default="brevitas",
        help="the format to write; compressed-tensors needs no plugin, but takes only weight-only "
        "schemes (default: brevitas)",
    )
    parser.add_argument(
        "--accept", choices=["config"], help="convert a checkpoint that was edited after export"
    )
    add_output_options(parser)
    add_arguments(parser)
    parser.set_defaults(run=run)


def _to_brevitas(options: argparse.Namespace, settings: ConvertOptions) -> list[str]:
    from ..checkpoint.staging import staged
    from ..checkpoint.summary import wrote
    from ..exporting.convert.convert import convert

    with staged(options.output, options.overwrite) as folder:
        assumptions = convert(options.folder, folder, settings)
    return [*assumptions, *wrote(options.output)]


def _to_compressed_tensors(options: argparse.Namespace, settings: ConvertOptions) -> list[str]:
    if importlib.util.find_spec("compressed_tensors") is None:
        raise RefusedError(
            "compressed-tensors is not installed. Install the `compressed-tensors` extra."
        )
    from ..checkpoint.staging import staged
    from ..checkpoint.written_files import written_bytes
    from ..exporting.compressed_tensors.convert import convert

    with staged(options.output, options.overwrite) as folder:
        lines = convert(options.folder, folder, settings, accept_edits=bool(options.accept))
    size = written_bytes(options.output)
    return [*lines, f"Wrote {options.output} ({size / 1e6:.1f} MB)."]


_TARGETS = {"brevitas": _to_brevitas, "compressed-tensors": _to_compressed_tensors}


def run(options: argparse.Namespace) -> int:
    from ..checkpoint.staging import check_target

    settings = {field.name: getattr(options, field.name) for field in fields(ConvertOptions)}
    check_target(options.output, options.overwrite, options.folder)
    print_lines(_TARGETS[options.to](options, ConvertOptions(**settings)))
    return 0
