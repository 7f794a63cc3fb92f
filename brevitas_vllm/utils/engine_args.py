"""The option `--engine-arg`, which the commands and the suite share."""

import argparse
import json
import re
from collections.abc import Mapping
from typing import Any

from .secrets import hidden, without_secrets


def _engine_arg(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        # vLLM's own flags take a bare word, such as `FLASH_ATTN`, and so does this one.
        if value[:1].isalpha() and value.lower() not in ("true", "false", "none"):
            return name, value
        # The value is not quoted, since it may be a secret.
        start = re.split(r"[^\w.-]", name)[0]
        raise argparse.ArgumentTypeError(
            f"{hidden(start)}: write NAME=JSON, as in block_size=32 or enforce_eager=true"
        ) from None


def engine_arg_words(arguments: Mapping[str, Any]) -> list[str]:
    """The options that give these arguments again, once the user has put their secrets back."""
    shown = without_secrets(arguments).items()
    return [f"--engine-arg={name}={json.dumps(value, default=repr)}" for name, value in shown]


ENGINE_ARG: dict[str, Any] = {
    "type": _engine_arg,
    "metavar": "NAME=JSON",
    "help": "an argument for vllm.LLM; may be repeated",
    "action": "append",
    "default": [],
}
