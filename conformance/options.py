"""The suite's options. This module loads before torch, and before pytest parses its arguments.

PYTEST_DONT_REWRITE, since the command has imported this module already.
"""

import argparse
import shlex
from pathlib import Path
from typing import Any

from brevitas_vllm.departures import DEPARTURES
from brevitas_vllm.utils.engine_args import ENGINE_ARG, engine_arg_words
from brevitas_vllm.utils.secrets import hidden
from brevitas_vllm.utils.shards import SHARD

DTYPES = "fp32", "bf16", "fp16"


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def _dtypes(text: str) -> list[str]:
    longer = dict(zip(("float32", "bfloat16", "float16"), DTYPES, strict=True))
    names = [longer.get(name, name) for name in map(str.strip, text.lower().split(","))]
    if unknown := set(names) - set(DTYPES):
        raise argparse.ArgumentTypeError(f"{unknown.pop()!r} is none of {', '.join(DTYPES)}")
    return names


def _sizes(text: str) -> list[int]:
    return [_positive(size) for size in text.split(",")]


def _value(kind: Any, metavar: str, about: str, **more: Any) -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": about, **more}


_REPEATED = {"action": "append", "default": []}
_LIST = {"action": "extend", "default": []}
OPTIONS: dict[str, dict[str, Any]] = {
    "--report": _value(Path, "DIR", "write report.json, report.html, summary.md and junit.xml"),
    "--expect": _value(Path, "TOML", "the failures that are known, each with its reason"),
    "--checkpoint": _value(
        str, "DIR", "also verify these folders or hub names, of any method", nargs="+", **_LIST
    ),
    "--accept": {
        "choices": ["config", *DEPARTURES],
        "help": "pass a --checkpoint despite an edit after its export, or a departure of vLLM's",
        **_REPEATED,
    },
    "--full": {
        "action": "store_true",
        "help": "also run the cases of the full tier, and --controls",
    },
    "--controls": {"action": "store_true", "help": "run each control, even if no case has failed"},
    "--shard": SHARD,
    "--dtype": _value(_dtypes, "LIST", "move every case to these, as in bf16,fp16", **_LIST),
    "--tp": _value(_sizes, "LIST", "move every case to these TP sizes, as in 1,2,8", **_LIST),
    "--device": _value(str, "DEVICE", "where Brevitas computes; by default, where vLLM does"),
    "--platform": _value(str, "CLASS", "fail unless vLLM finds this one, such as NPUPlatform"),
    "--engine-arg": ENGINE_ARG,
    "--engine-timeout": _value(_positive, "SECONDS", "until an engine counts as hung", default=600),
    "--node": _value(
        shlex.split, "COMMAND", "starts Python on a further machine; may be repeated", **_REPEATED
    ),
    "--seed": _value(int, "N", "of models, prompts and examples", default=0),
    "--seeds": _value(_positive, "N", "run each engine case on this many seeds", default=1),
    "--examples": _value(int, "N", "for each property; 0 is a quick run", default=0),
}


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("conformance")
    for flag, settings in OPTIONS.items():
        group.addoption(flag, **settings)


def to_repeat(option: Any) -> list[str]:
    """The options that decide how a test of this run goes."""
    words = ["--full"] * option.full + ["--controls"] * option.controls
    words += [
        f"--{name}={getattr(option, name)}"
        for name in ("seed", "examples", "device", "platform")
        if getattr(option, name)
    ]
    words += [f"--seeds={option.seeds}"] * (option.seeds > 1)
    words += [
        f"--{name}={x}"
        for name in ("dtype", "tp", "checkpoint", "accept")
        for x in getattr(option, name)
    ]
    words += engine_arg_words(dict(option.engine_arg))
    return words + [hidden(f"--node={shlex.join(command)}") for command in option.node]
