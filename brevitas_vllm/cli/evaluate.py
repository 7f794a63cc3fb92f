"""`brevitas-vllm evaluate`."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import RefusedError
from ..utils.engine_args import ENGINE_ARG
from ..utils.packages import installed
from .options import LIST, TEXT, count
from .output import print_lines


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
    from ..evaluation import page, table

    if options.report:
        page.FILES.prepare(options.report)
    if options.tasks and not installed("lm-eval"):
        raise RefusedError("--tasks needs lm-evaluation-harness. Install the `tasks` extra.")
    from ..engines.pool import Engines
    from ..evaluation.inputs import find_inputs
    from ..evaluation.ranking import with_rankings
    from ..evaluation.run import check_flags, run_evaluation
    from ..utils.progress import progress_on_stderr
    from ..verification.flags import resolve_flags

    inputs = find_inputs(options.checkpoints, options.original, options.text, options.text_field)
    with progress_on_stderr() as progress:
        with Engines(progress=progress) as engines:
            given = options.tp, options.dtype, dict(options.engine_arg), options.config
            flags = resolve_flags(engines, *given)
            check_flags(engines, inputs, flags)
            report = run_evaluation(
                engines, inputs, flags, options.tasks, options.task_limit or None
            )
        # The figures are printed and saved before the ranking, in case that runs out of memory.
        print_lines(table.table_lines(report))
        if options.report:
            page.write_evaluation(report, options.report, options.layers)
        if options.layers:
            progress("Ranking the layers")
            report = with_rankings(report, inputs)
    print_lines(table.closing_lines(report, options.layers))
    if options.report:
        page.write_evaluation(report, options.report, options.layers)
    return int(report.failed)
