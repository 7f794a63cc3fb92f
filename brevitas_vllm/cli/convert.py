"""`brevitas-vllm convert`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..exporting.convert.options import ConvertOptions, add_arguments
from .output import add_output_options, print_lines, wrote


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("convert", help="make a checkpoint of Brevitas' own vLLM export")
    parser.add_argument("folder", type=Path, metavar="BREVITAS_EXPORT")
    add_output_options(parser)
    add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..checkpoint.staging import check_target, staged
    from ..exporting.convert.convert import convert

    settings = {field.name: getattr(options, field.name) for field in fields(ConvertOptions)}
    check_target(options.output, options.overwrite, options.folder)
    with staged(options.output, options.overwrite) as folder:
        assumptions = convert(options.folder, folder, ConvertOptions(**settings))
    print_lines([*assumptions, *wrote(options.output)])
    return 0
