"""`brevitas-vllm replay`."""

import argparse
from pathlib import Path
from typing import Any

from ..utils.engine_args import ENGINE_ARG
from ..utils.printing import print_lines
from .options import add_text_options


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("replay", help="run the op of a failure again")
    parser.add_argument("file", type=Path, metavar="FILE", help="as `verify` or the suite saved it")
    parser.add_argument("--engine-arg", **ENGINE_ARG)
    parser.add_argument("--checkpoint", metavar="DIR", help="for a failure that needs the model")
    parser.add_argument("--lora", action="append", default=[], metavar="DIR", help="its adapters")
    add_text_options(parser, "the text that it failed in")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..engines.pool import Engines
    from ..verification.replay import replay

    with Engines() as engines:
        replayed = replay(
            *(engines, options.file, dict(options.engine_arg)),
            *(options.checkpoint, options.lora, options.text, options.text_field),
        )
    print_lines(str(replayed).split("\n"))
    return int(replayed.is_reproduced)
