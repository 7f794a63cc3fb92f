"""The `brevitas-vllm` command. Exit status: 0 passed, 1 a check failed, 2 bad usage or input."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from . import suites
from .errors import EngineError, RefusedError
from .presets import PRESETS

_SUITES = {
    "conformance": "prove that this vLLM computes what Brevitas does",
    "benchmarks": "time the kernels and the engine",
}


def _quantize(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("brevitas") is None:
        raise RefusedError("Brevitas is not installed. Install the `export` extra.")
    if options.calibration and options.scheme:
        raise RefusedError(
            "The presets need no calibration data; --calibration goes with --config."
        )
    from .capture.quantize import quantize_with_preset, quantize_with_recipe
    from .capture.source import Source

    source = Source(options.model, options.trust_remote_code)
    if options.scheme:
        quantize_with_preset(source, options.scheme, options.output)
    else:
        quantize_with_recipe(source, options.config, options.calibration, options.output)
    size = sum(file.stat().st_size for file in options.output.rglob("*") if file.is_file())
    print(f"Wrote {options.output} ({size / 1e6:.1f} MB).")
    return 0


def _verify(options: argparse.Namespace) -> int:
    from .verification import verify

    report = verify(options.folder, tp=options.tp)
    print(report)
    return 0 if report.passed else 1


def _compare(options: argparse.Namespace) -> int:
    from .report.compare import compare
    from .report.schema import load

    sections = compare(load(options.old), load(options.new))
    for section in sections:
        print(f"{section.title} ({len(section.lines)}):", *section.lines, sep="\n  ")
    regressions = [section.title.lower() for section in sections if section.is_regression]
    print(f"REGRESSION: {'; '.join(regressions)}." if regressions else "No regression.")
    return int(bool(regressions))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="brevitas-vllm", description="Serve Brevitas-quantized models on vLLM, exactly."
    )
    parser.add_argument("--version", action="version", version=version("brevitas-vllm"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    quantize = commands.add_parser("quantize", help="quantize a model with Brevitas and export it")
    quantize.add_argument("model", metavar="MODEL", help="a folder, or a name on Hugging Face")
    how = quantize.add_mutually_exclusive_group(required=True)
    how.add_argument("--scheme", choices=PRESETS, help="a preset, which needs no data")
    how.add_argument(
        "--config", type=Path, metavar="YAML", help="a recipe for Brevitas' LLM entry point"
    )
    quantize.add_argument(
        "--calibration", type=Path, metavar="FILE", help="UTF-8 text, for the recipe's data set"
    )
    quantize.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )
    quantize.add_argument(
        "--trust-remote-code", action="store_true", help="run the Python code that comes with MODEL"
    )
    quantize.set_defaults(run=_quantize)

    verify = commands.add_parser("verify", help="check a checkpoint on a real engine")
    verify.add_argument("folder", type=Path, metavar="DIR")
    verify.add_argument("--tp", type=int, default=1, metavar="N", help="tensor-parallel size")
    verify.set_defaults(run=_verify)

    for suite, about in _SUITES.items():
        epilog = "Any other argument goes to pytest, such as -k WORDS or -x."
        command = commands.add_parser(suite, help=about, epilog=epilog, allow_abbrev=False)
        suites.add_options(command, suite)
        command.set_defaults(suite=suite)

    compare = commands.add_parser("compare", help="list what changed between two reports")
    compare.add_argument("old", type=Path, metavar="OLD.json")
    compare.add_argument("new", type=Path, metavar="NEW.json")
    compare.set_defaults(run=_compare)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments, parser = sys.argv[1:] if arguments is None else arguments, _parser()
    try:
        if suite := getattr(parser.parse_known_args(arguments)[0], "suite", None):
            return suites.run(suite, arguments[1:])
        options = parser.parse_args(arguments)
        status: int = options.run(options)
    except (RefusedError, EngineError, OSError) as error:
        print(f"brevitas-vllm: {error}", file=sys.stderr)
        return 1 if isinstance(error, EngineError) else 2
    except KeyboardInterrupt:
        return 130
    return status
