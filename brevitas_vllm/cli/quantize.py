"""`brevitas-vllm quantize`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..quantization.presets import DEFAULT_TOKENS, PRESETS
from .options import LIST, TEXT, add_output_options, count


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("quantize", help="quantize a model with Brevitas and export it")
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on Hugging Face")
    how = parser.add_mutually_exclusive_group(required=True)
    how.add_argument("--scheme", choices=PRESETS, help="a preset")
    how.add_argument(
        "--config", type=Path, metavar="YAML", help="a recipe for Brevitas' LLM entry point"
    )
    parser.add_argument("--calibration", metavar="TEXT", help=f"to calibrate on: {TEXT}")
    parser.add_argument(
        "--calibration-tokens",
        type=count,
        metavar="N",
        help=f"how much of that text a preset uses (default: {DEFAULT_TOKENS})",
    )
    parser.add_argument(
        "--bits",
        type=float,
        metavar="B",
        help="a preset's budget for each quantized weight, with its scales",
    )
    parser.add_argument(
        "--perplexity", metavar="TEXT", help="report it before and after, and record it"
    )
    parser.add_argument(
        "--keep-float", **LIST, help="linear layers to leave in float, by names or patterns with *"
    )
    parser.add_argument(
        "--text-field", metavar="NAME", help="of a record in TEXT (default: text, or messages)"
    )
    parser.add_argument(
        "--device", help="for a preset and for --perplexity (default: the accelerator, if any)"
    )
    parser.add_argument("--revision", help="of a MODEL on Hugging Face")
    add_output_options(parser)
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the Python code that comes with MODEL"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..quantization.run import quantize

    arguments = {name: value for name, value in vars(options).items() if name != "run"}
    quantize(**arguments, out=sys.stdout)
    return 0
