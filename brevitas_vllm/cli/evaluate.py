"""`brevitas-vllm evaluate`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..utils.engine_args import ENGINE_ARG
from .options import LIST, TEXT, count


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "evaluate", help="compare served checkpoints with their float model: quality, size, speed"
    )
    parser.add_argument(
        "checkpoints", nargs="+", metavar="DIR", help="a folder, or a name on Hugging Face"
    )
    parser.add_argument("--text", help=f"{TEXT} (default: that of `quantize --perplexity`)")
    parser.add_argument(
        "--text-field", metavar="NAME", help="of a record in TEXT (default: text, or messages)"
    )
    parser.add_argument(
        "--original", metavar="MODEL", help="the float model (default: that of `quantize`)"
    )
    parser.add_argument("--tasks", **LIST, help="of lm-evaluation-harness: names, or YAML files")
    parser.add_argument("--task-limit", type=count, metavar="N", help="examples of each task")
    parser.add_argument(
        "--layers",
        type=count,
        default=5,
        metavar="N",
        help="list this many layers with most error (default: 5); 0 skips the ranking",
    )
    parser.add_argument("--tp", type=int, metavar="N", help="tensor-parallel size")
    parser.add_argument("--dtype", help="serve in this, and not in each model's own")
    parser.add_argument("--config", metavar="YAML", help="the file that you give `vllm serve`")
    parser.add_argument("--engine-arg", **ENGINE_ARG)
    parser.add_argument("--report", type=Path, metavar="DIR", help="write JSON and a page there")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..evaluation.evaluate import evaluate

    result = evaluate(
        options.checkpoints,
        text=options.text,
        text_field=options.text_field,
        original=options.original,
        tasks=options.tasks,
        task_limit=options.task_limit,
        layers=options.layers,
        tp=options.tp,
        dtype=options.dtype,
        config=options.config,
        engine_args=dict(options.engine_arg),
        report=options.report,
        out=sys.stdout,
    )
    return int(result.failed)
