"""Keeps tokens and keys out of reports, logs and errors.

Other programs repeat a secret without its name. So `remember` is given whatever the user passes in,
and `hidden` then finds those values in any text that goes out.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml

HIDDEN = "[hidden]"
# Most names that end in `token` or `key`, such as `eos_token`, are a model's and hold no secret.
_NAME = re.compile(
    r"(^|\.)(token|key|sig)$"
    r"|(hf|hub|api|auth|access|session|security|refresh|bearer|sas|github)[_-]?token$"
    r"|(api|access|secret|private|account|auth)[_-]?keys?([_-]?id)?$"
    r"|(secret|password|passwd|credentials?|authorization|signature)$",
    re.IGNORECASE,
)
# This finds `name=value`, `name: value` and `--name value`, also in text that does not parse.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=(?:--([\w.-]+)\s+|-*([\w.-]+)["']?\s*[=:]\s*)"""
    r"""\[?["']?(?:Bearer\ |Basic\ )?([^\s"'&,\]}]+))"""
)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s\"']+(?=@)")
_ALWAYS_HIDDEN = (
    _CREDENTIALS,
    re.compile(r"\bhf_[A-Za-z0-9]{30,}"),
    # pydantic shortens a long value, and what is left of a secret would not be recognized.
    re.compile(r"(?<=input_value=).*\.\.\..*(?=, input_type=)"),
)
# A value shorter than the first would match by chance. Up to the second, it must be a whole word.
_SHORTEST, _LONGEST_WORD = 4, 7
# A repeated command has the mask as a value, which is read with or without its brackets.
_NO_SECRETS = "true", "false", "none", "null", HIDDEN, HIDDEN[:-1], HIDDEN[1:-1]

_remembered: set[str] = set()


def _in_text(text: str) -> Iterator[str]:
    for flag, name, value in _ASSIGNMENT.findall(text):
        if _NAME.search(flag or name):
            yield value
    for credentials in _CREDENTIALS.findall(text):
        # Without a password, the user's name is the token.
        yield unquote(credentials.split(":", 1)[-1])
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            yield from _secrets(json.loads(text))


def _secrets(value: object, *, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _secrets(part, is_secret=is_secret or bool(_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _secrets(part, is_secret=is_secret)
    elif is_secret:
        yield str(value).strip()
    elif isinstance(value, str):
        yield from _in_text(value)


def remember(value: object) -> None:
    """Notes the secrets in engine arguments at any depth, in an environment, or in a text."""
    _remembered.update(_secrets(value))


def remember_command(words: Sequence[str]) -> None:
    remember(" ".join(words))


def remember_file(path: str | os.PathLike[str]) -> None:
    """For a YAML file. If it cannot be read, the code that needs it will say so."""
    with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        content = Path(path).read_bytes()
        remember(content.decode(errors="replace"))
        remember(yaml.safe_load(content))


def _known() -> list[str]:
    """Each secret as it may be printed. The longest come first, since one may contain another."""
    variables = {value.strip() for name, value in os.environ.items() if _NAME.search(name)}
    secrets = (s for s in _remembered | variables if len(s) >= _SHORTEST)
    forms = {
        form
        for secret in secrets
        if secret.lower() not in _NO_SECRETS
        for form in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1])
    }
    forms |= {quote(form, safe="", errors="replace") for form in forms}
    return sorted(forms, key=len, reverse=True)


def _hidden(text: str, known: Sequence[str]) -> str:
    for secret in filter(text.__contains__, known):
        edge = "" if len(secret) > _LONGEST_WORD else "[A-Za-z0-9]"
        pattern = f"(?<!{edge}){re.escape(secret)}(?!{edge})" if edge else re.escape(secret)
        text = re.sub(pattern, HIDDEN, text)
    for always in _ALWAYS_HIDDEN:
        text = always.sub(HIDDEN, text)
    return text


def hidden(text: str) -> str:
    """The text without the remembered secrets, those of the environment, or a URL's credentials."""
    return _hidden(text, _known())


def without_secrets(value: Any) -> Any:
    """A copy of JSON-like data with each string `hidden`. A named secret goes at any length."""
    known = _known()

    def copy(part: Any, name: object = "") -> Any:
        if isinstance(part, Mapping):
            return {key: copy(each, key) for key, each in part.items()}
        if isinstance(part, list | tuple):
            return [copy(each, name) for each in part]
        if not isinstance(part, str):
            return part
        return HIDDEN if _NAME.search(str(name)) else _hidden(part, known)

    return copy(value)
