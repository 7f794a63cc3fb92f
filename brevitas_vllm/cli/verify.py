"""`brevitas-vllm verify`."""

import argparse
from typing import Any

from ..utils.engine_args import ENGINE_ARG
from .output import print_lines


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("verify", help="check a checkpoint on a real engine")
    parser.add_argument(
        "checkpoint",
        metavar="DIR",
        help="a Brevitas or float checkpoint: a folder, or a name on Hugging Face",
    )
    parser.add_argument("--tp", type=int, metavar="N", help="tensor-parallel size")
    parser.add_argument(
        "--workload",
        type=lambda text: [name.strip() for name in text.split(",")],
        action="extend",
        metavar="LIST",
        help="some of short, long, crowded, prefix, preempted, sampled and speculative, or all; "
        "by default, all but speculative",
    )
    parser.add_argument("--config", metavar="YAML", help="the file that you give `vllm serve`")
    parser.add_argument("--engine-arg", **ENGINE_ARG)
    parser.add_argument(
        "--lora",
        action="append",
        default=[],
        metavar="DIR",
        help="also serve this adapter, and compare it with peft; may be repeated",
    )
    parser.add_argument("--dtype", help="serve in this, and not in the checkpoint's own")
    parser.add_argument("--revision", help="of a checkpoint on Hugging Face")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of prompts and draws")
    parser.add_argument("--report", metavar="DIR", help="write the report and any failures there")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from ..verification.verify import verify

    revision = {"revision": options.revision} if options.revision else {}
    report = verify(
        options.checkpoint,
        tp=options.tp,
        workloads=options.workload,
        engine_args=dict(options.engine_arg) | revision,
        config=options.config,
        dtype=options.dtype,
        seed=options.seed,
        report=options.report,
        lora=options.lora,
    )
    print_lines(str(report).split("\n"))
    return 0 if report.passed else 1
