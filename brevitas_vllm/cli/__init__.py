"""The `brevitas-vllm` command. Exit status: 0 passed, 1 a check failed, 2 bad usage or input.

Each subcommand is a module with `add_parser` and `run`. They import torch only inside `run`, so
that `--help` is quick.
"""

import argparse
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from ..errors import EngineError, RefusedError
from ..utils.garbage import collect_less_often
from ..utils.patching import replaced_attributes
from ..utils.secrets import hidden, remember_command, remember_file
from ..utils.text import printable
from . import compare, convert, evaluate, inspect, merge, quantize, replay, suites, verify

_COMMANDS = quantize, convert, inspect, verify, evaluate, replay, suites, merge, compare


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(hidden(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="brevitas-vllm", description="Serve Brevitas-quantized models on vLLM, exactly."
    )
    parser.add_argument("--version", action="version", version=version("brevitas-vllm"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands)
    return parser


def _format_warning(message: object, *_: object) -> str:
    """Leaves out the file and line of our source, which mean nothing to the user."""
    return hidden(f"Warning: {message}\n")


def _print_traceback(*exception: Any) -> None:
    print(hidden("".join(traceback.format_exception(*exception))), end="", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments, parser = sys.argv[1:] if arguments is None else arguments, _parser()
    remember_command(arguments)
    sys.excepthook = _print_traceback
    collect_less_often()
    # A job scheduler stops us with SIGTERM, which should clean up just as Ctrl-C does.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if suite := getattr(parser.parse_known_args(arguments)[0], "suite", None):
            return suites.run(suite, arguments[1:])
        options = parser.parse_args(arguments)
        if config := getattr(options, "config", None):
            remember_file(config)
        with replaced_attributes(warnings, formatwarning=_format_warning):
            status: int = options.run(options)
    except BrokenPipeError:  # The reader has gone, as after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (RefusedError, EngineError, OSError) as error:
        # The message can quote a user's file, so indent it to keep it apart from our own lines.
        print(printable(hidden(f"brevitas-vllm: {error}")).replace("\n", "\n  "), file=sys.stderr)
        return 1 if isinstance(error, EngineError) else 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return status
