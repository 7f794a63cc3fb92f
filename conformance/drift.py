"""Checks the installed vLLM against the contracts. Each check raises with what has changed."""

import ast
import dis
import inspect
from collections.abc import Iterator
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from typing import Any

import brevitas_vllm

from .results import MismatchError

_BY_POSITION = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_VARIABLE = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def imported_names() -> dict[str, list[str]]:
    """Each name that our source imports from vLLM, with the files that do."""
    root, found = Path(brevitas_vllm.__file__).parent, {}
    for file in sorted(root.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("vllm."):
                for alias in node.names:
                    users = found.setdefault(f"{node.module}:{alias.name}", [])
                    users.append(file.relative_to(root).as_posix())
    return found


def resolve(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        found = import_module(module)
        for part in path.split("."):
            is_submodule = hasattr(found, "__path__") and not hasattr(found, part)
            found = import_module(f"{module}.{part}") if is_submodule else getattr(found, part)
    except (ImportError, AttributeError) as error:
        raise MismatchError(f"{name} is gone: {error}") from None
    return found


def _parameters(function: Any) -> list[Parameter]:
    # vLLM's layers choose their class in a __new__ that takes anything.
    if inspect.isclass(function) and inspect.isfunction(function.__init__):
        return _parameters(function.__init__)[1:]
    return list(inspect.signature(function).parameters.values())


def _shown(parameters: list[Parameter]) -> str:
    plain = [p.replace(annotation=Parameter.empty) for p in parameters]
    return str(inspect.Signature(plain))


def _call_problem(parameters: list[Parameter], by_position: list[str], named: list[str]) -> str:
    slots = [p.name for p in parameters if p.kind in _BY_POSITION]
    if slots[: len(by_position)] != by_position:
        return f"it no longer begins with ({', '.join(by_position)})"
    try:
        inspect.Signature(parameters).bind(*by_position, **dict.fromkeys(named))
    except TypeError as error:
        return str(error)
    return ""


def check_call(name: str, arguments: str) -> None:
    parameters, words = _parameters(resolve(name)), arguments.split()
    named = [word[:-1] for word in words if word.endswith("=")]
    if problem := _call_problem(parameters, words[: len(words) - len(named)], named):
        raise MismatchError(f"{name} has changed: {problem}. It now takes {_shown(parameters)}")


def check_replaced(name: str, expected: str) -> None:
    parameters = _parameters(resolve(name))
    if [p.name for p in parameters] != expected.split():
        raise MismatchError(
            f"{name} now takes {_shown(parameters)}, and our stand-in "
            f"({', '.join(expected.split())})"
        )


def check_override(theirs: str, ours: str, method: str) -> None:
    """Ours must take all that vLLM may pass, by position or by name, and need no more."""
    given, taken = (_parameters(resolve(f"{name}.{method}")) for name in (theirs, ours))
    names = [p.name for p in given if p.kind not in _VARIABLE]
    slots = [p.name for p in given if p.kind in _BY_POSITION]
    by_position = slots[: sum(p.kind in _BY_POSITION for p in taken)]
    if _call_problem(taken, by_position, names[len(by_position) :]):
        raise MismatchError(
            f"{theirs}.{method} now takes {_shown(given)}, and ours {_shown(taken)}"
        )


def check_complete(theirs: str, ours: str) -> None:
    if missing := sorted(getattr(resolve(ours), "__abstractmethods__", ())):
        raise MismatchError(f"{theirs} has new abstract methods: {', '.join(missing)}")


def _instance_attributes(kind: type) -> Iterator[str]:
    yield from dir(kind)
    for base in kind.__mro__:
        yield from inspect.get_annotations(base)
        for method in filter(inspect.isfunction, vars(base).values()):
            steps = dis.get_instructions(inspect.unwrap(method))
            yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def check_attributes(name: str, attributes: str) -> None:
    known = set(_instance_attributes(resolve(name)))
    if gone := [attribute for attribute in attributes.split() if attribute not in known]:
        raise MismatchError(f"{name} no longer has {', '.join(gone)}")
