"""`brevitas-vllm verify`."""

import argparse
from typing import Any

from .output import print_lines


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("verify", help="check a checkpoint on a real engine")
    parser.add_argument(
        "checkpoint",
        metavar="DIR",
        help="a Brevitas or float checkpoint: a folder, or a name on Hugging Face",
    )
    parser.add_argument("--tp", type=int, default=1, metavar="N", help="tensor-parallel size")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..verification.verify import verify

    report = verify(options.checkpoint, tp=options.tp)
    print_lines(str(report).split("\n"))
    return 0 if report.passed else 1
