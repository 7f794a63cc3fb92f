"""The `brevitas-vllm` command. Exit status: 0 passed, 1 a check failed, 2 bad usage or input."""

import argparse
import importlib.util
import json
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

from . import suites
from .convert import options as conversion
from .errors import EngineError, RefusedError
from .presets import PRESETS
from .text import printable

_SUITES = {
    "conformance": "prove that this vLLM computes what Brevitas does",
    "benchmarks": "time the kernels and the engine",
}
_TEXT = "a text or JSON Lines file, or a data set as NAME[:CONFIG[:SPLIT]]"


def _say(lines: Iterable[object]) -> None:
    print(*(printable(str(line), keep="") for line in lines), sep="\n", flush=True)


def _wrote(folder: Path) -> str:
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    return f"Wrote {folder} ({size / 1e6:.1f} MB)."


def _quantize(options: argparse.Namespace) -> int:
    from .format.staging import check_target

    if importlib.util.find_spec("brevitas") is None:
        raise RefusedError("Brevitas is not installed. Install the `export` extra.")
    if options.calibration and options.scheme:
        raise RefusedError(
            "The presets need no calibration data; --calibration goes with --config."
        )
    inputs = options.model, options.config, options.calibration, options.perplexity
    check_target(options.output, options.overwrite, *inputs)
    from .capture.corpus import Corpus
    from .capture.export import export
    from .capture.quantize import quantize
    from .capture.source import Source

    texts = (name and Corpus(name, options.text_field) for name in inputs[2:])
    source = Source(options.model, options.trust_remote_code)
    model, processor, perplexity = quantize(source, options.scheme or options.config, *texts)
    export(model, options.output, processor, overwrite=options.overwrite)
    _say([_wrote(options.output)])
    if perplexity:
        perplexity.measure(model)
        _say([perplexity])
    return 0


def _convert(options: argparse.Namespace) -> int:
    from .convert.folder import convert
    from .format.staging import check_target, staged

    given = {field.name: getattr(options, field.name) for field in fields(conversion.Options)}
    check_target(options.output, options.overwrite, options.folder)
    with staged(options.output, options.overwrite) as folder:
        assumed = convert(options.folder, folder, conversion.Options(**given))
    _say([*assumed, _wrote(options.output)])
    return 0


def _inspect(options: argparse.Namespace) -> int:
    from .inspection import inspect, lines

    found = inspect(options.folder)
    _say(json.dumps(found, indent=2).split("\n") if options.json else lines(found))
    return 0


def _verify(options: argparse.Namespace) -> int:
    from .verification import verify

    report = verify(options.folder, tp=options.tp)
    _say(str(report).split("\n"))
    return 0 if report.passed else 1


def _compare(options: argparse.Namespace) -> int:
    from .report.compare import compare
    from .report.schema import load

    sections = compare(load(options.old), load(options.new))
    for section in sections:
        _say([f"{section.title} ({len(section.lines)}):", *(f"  {x}" for x in section.lines)])
    regressions = [section.title.lower() for section in sections if section.is_regression]
    _say([f"REGRESSION: {'; '.join(regressions)}." if regressions else "No regression."])
    return int(bool(regressions))


def _add_output(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )
    command.add_argument(
        "--overwrite", action="store_true", help="replace the checkpoint in DIR, once this is done"
    )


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
    quantize.add_argument("--calibration", metavar="TEXT", help=f"for the recipe: {_TEXT}")
    quantize.add_argument("--perplexity", metavar="TEXT", help="report it before and after")
    quantize.add_argument(
        "--text-field", metavar="NAME", help="of a record in TEXT (default: text, or messages)"
    )
    _add_output(quantize)
    quantize.add_argument(
        "--trust-remote-code", action="store_true", help="run the Python code that comes with MODEL"
    )
    quantize.set_defaults(run=_quantize)

    convert = commands.add_parser("convert", help="make a checkpoint of Brevitas' own vLLM export")
    convert.add_argument("folder", type=Path, metavar="BREVITAS_EXPORT")
    _add_output(convert)
    conversion.add_arguments(convert)
    convert.set_defaults(run=_convert)

    inspect = commands.add_parser("inspect", help="show a checkpoint's schemes, size and TP sizes")
    inspect.add_argument("folder", type=Path, metavar="DIR")
    inspect.add_argument("--json", action="store_true", help="for programs, with every layer")
    inspect.set_defaults(run=_inspect)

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
    # A scheduler's SIGTERM then cleans up as Ctrl-C does.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if suite := getattr(parser.parse_known_args(arguments)[0], "suite", None):
            return suites.run(suite, arguments[1:])
        options = parser.parse_args(arguments)
        with patch.object(warnings, "formatwarning", lambda text, *_: f"Warning: {text}\n"):
            status: int = options.run(options)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (RefusedError, EngineError, OSError) as error:
        # Indented, so that no line of it can pass for one of ours.
        print(printable(f"brevitas-vllm: {error}").replace("\n", "\n  "), file=sys.stderr)
        return 1 if isinstance(error, EngineError) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return status
