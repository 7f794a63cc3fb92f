"""The option `--engine-arg`, which the commands and the suite share."""

import argparse
import json
from typing import Any


def _engine_arg(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        # vLLM's own flags take a bare word, such as `FLASH_ATTN`, and so does this one.
        if value[:1].isalpha() and value.lower() not in ("true", "false", "none"):
            return name, value
        raise argparse.ArgumentTypeError(
            f"{text}: write NAME=JSON, as in block_size=32 or enforce_eager=true"
        ) from None


ENGINE_ARG: dict[str, Any] = {
    "type": _engine_arg,
    "metavar": "NAME=JSON",
    "help": "an argument for vllm.LLM; may be repeated",
    "action": "append",
    "default": [],
}
