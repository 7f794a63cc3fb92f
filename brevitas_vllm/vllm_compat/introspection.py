"""Looks names and signatures up in the installed vLLM. A path is `module:Class.attribute`."""

import ast
import inspect
from functools import cache
from importlib import import_module
from inspect import Parameter
from types import ModuleType
from typing import Any

BY_POSITION = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
VARIABLE = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def resolve(path: str) -> Any:
    """Raises `ImportError` or `AttributeError` if it is gone."""
    module, _, names = path.partition(":")
    found = import_module(module)
    for name in filter(None, names.split(".")):
        is_submodule = hasattr(found, "__path__") and not hasattr(found, name)
        found = import_module(f"{module}.{name}") if is_submodule else getattr(found, name)
    return found


def parameters_of(function: Any) -> list[Parameter] | None:
    """None for a wrapper that hides them, as one of a vendor's may."""
    # vLLM's layers choose their class in a __new__ that takes anything.
    is_class = inspect.isclass(function) and inspect.isfunction(function.__init__)
    own = list(inspect.signature(function.__init__ if is_class else function).parameters.values())
    if [each.kind for each in own if each.name not in ("self", "cls")] == list(VARIABLE):
        return None
    return own[is_class:]


def shown(parameters: list[Parameter]) -> str:
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def call_problem(parameters: list[Parameter], by_position: list[str], named: list[str]) -> str:
    slots = [each.name for each in parameters if each.kind in BY_POSITION]
    if slots[: len(by_position)] != by_position:
        return f"it no longer begins with ({', '.join(by_position)})"
    try:
        inspect.Signature(parameters).bind(*by_position, **dict.fromkeys(named))
    except TypeError as error:
        return str(error)
    return ""


@cache
def _syntax_tree(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(import_module(module)))


def _definitions(owner: type | ModuleType) -> list[ast.AST]:
    """The source is read, since a vendor may have replaced the functions of the live class."""
    if isinstance(owner, ModuleType):
        return [_syntax_tree(owner.__name__)]
    bases = (base for base in owner.__mro__ if base.__module__.startswith("vllm."))
    return [
        node
        for base in bases
        for node in _syntax_tree(base.__module__).body
        if isinstance(node, ast.ClassDef) and node.name == base.__name__
    ]


def written_parameters(kind: type, method: str) -> list[str]:
    """The positional ones after `self`, as in the source. A vendor's wrapper may hide them."""
    members = (member for node in _definitions(kind) for member in ast.iter_child_nodes(node))
    found = next(x for x in members if isinstance(x, ast.FunctionDef) and x.name == method)
    return [argument.arg for argument in found.args.args[1:]]


@cache
def attributes_set_by(owner: type | ModuleType) -> set[str]:
    nodes = (node for definition in _definitions(owner) for node in ast.walk(definition))
    return {x.attr for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)}


@cache
def names_used_by(owner: type | ModuleType) -> set[object]:
    """Its attributes of any object, and its constants, which `getattr` may be given."""
    nodes = [node for definition in _definitions(owner) for node in ast.walk(definition)]
    attributes: set[object] = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {node.value for node in nodes if isinstance(node, ast.Constant)}


def has_attribute(owner: type | ModuleType, name: str) -> bool:
    """For a class, whether its instances have it."""
    if isinstance(owner, ModuleType):
        return hasattr(owner, name)
    annotated = (inspect.get_annotations(base) for base in owner.__mro__)
    is_in_class = name in dir(owner) or any(name in each for each in annotated)
    return is_in_class or name in attributes_set_by(owner)
