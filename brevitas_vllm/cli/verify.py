"""`brevitas-vllm verify`."""

import argparse
from typing import Any

from ..departures import DEPARTURES
from ..errors import RefusedError
from ..utils.engine_args import ENGINE_ARG
from ..utils.printing import print_lines
from .options import LIST, TEXT, add_text_options

_STARTED = "The server is already running, so give that to `vllm serve`"
# The options that cannot go with --url, and what to do instead.
_NOT_WITH_URL = {
    "tp": _STARTED,
    "config": _STARTED,
    "engine_arg": _STARTED,
    "blocks": "A server computes them all",
    "lora": "An adapter is compared only in lockstep, so leave one of them out",
    "report": "Its files are those of lockstep, so save the printed verdict instead",
}
_ONLY_WITH_URL = "model", "timeout"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("verify", help="check a checkpoint on a real engine")
    parser.add_argument(
        "checkpoint",
        metavar="DIR",
        help="of Brevitas, of another method or in float: a folder, or a name on Hugging Face",
    )
    parser.add_argument("--tp", type=int, metavar="N", help="tensor-parallel size")
    parser.add_argument(
        "--workload",
        **LIST | {"default": None},
        help="some of short, long, crowded, prefix, preempted, sampled, longest, full, decoded, "
        "reused, penalized, invariant, text and speculative, or all; by default, all but "
        "speculative",
    )
    add_text_options(parser, f"also run this text: {TEXT}")
    parser.add_argument(
        "--positions",
        type=int,
        metavar="N",
        help="the most tokens in one request or step; by default, what the model's size allows",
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
    parser.add_argument("--dtype", help="serve in this, and not in the one that `vllm serve` takes")
    parser.add_argument(
        "--accept",
        **LIST,
        help="config, to verify the model as edited since its export; or departures of vLLM's: "
        + ", ".join(DEPARTURES),
    )
    parser.add_argument(
        "--blocks", metavar="LIST", help="load and compare only these, as in 0,15,30-31"
    )
    parser.add_argument("--revision", help="of a checkpoint on Hugging Face")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of prompts and draws")
    parser.add_argument("--report", metavar="DIR", help="write the report and any failures there")
    server = parser.add_argument_group(
        "a running server",
        "Compares only log-probabilities, under the workloads that the API allows. Any API key "
        "is read from VLLM_API_KEY, and --dtype says what the server computes in.",
    )
    server.add_argument("--url", help="check this OpenAI-compatible server, and start no engine")
    server.add_argument("--model", metavar="NAME", help="the served model, if there are several")
    server.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="for each of six tries; by default, 600"
    )
    parser.set_defaults(run=run)


def _shared(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("text", "text_field", "positions")}


def _check_server(options: argparse.Namespace) -> int:
    for name, instead in _NOT_WITH_URL.items():
        if getattr(options, name) not in (None, []):
            raise RefusedError(f"--{name.replace('_', '-')} cannot go with --url. {instead}.")

    from ..verification.server.verify import verify_url

    verdict = verify_url(
        options.checkpoint,
        options.url,
        model=options.model,
        workloads=options.workload,
        dtype=options.dtype,
        revision=options.revision,
        seed=options.seed,
        timeout=options.timeout,
        accept=options.accept,
        **_shared(options),
    )
    print_lines(verdict.lines())
    return 0 if verdict.passed else 1


def run(options: argparse.Namespace) -> int:
    if options.url is not None:
        return _check_server(options)
    for name in _ONLY_WITH_URL:
        if getattr(options, name) is not None:
            raise RefusedError(f"--{name} is about a running server, so it needs --url.")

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
        accept=options.accept,
        blocks=options.blocks,
        **_shared(options),
    )
    print_lines(str(report).split("\n"))
    return 0 if report.passed else 1
