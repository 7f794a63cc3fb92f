"""`python -m brevitas_vllm.vllm_compat.lint` finds uses of vLLM that bypass the contracts.

It reads only our source. In the code that runs inside an engine:

- A private name that its file does not define is used through its contract.
- A name that is looked up as a string, or set on another object, is ours or has a contract.
- A class or module of vLLM's is patched only through a contract.
- A name of vLLM's is never assigned to directly, which would succeed although vLLM had dropped it.
"""

import ast
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from .contracts import CONTRACTS

PACKAGE = Path(__file__).parents[1]
_INSIDE_AN_ENGINE = (
    "plugin",
    "engines",
    "recorder",
    "replayer",
    "reference_platform",
    "evaluation",
    "vllm_utils",
)
# Each of these is given an object, and then the name of its attribute or new values by keyword.
_FOR_GOOD = {"setattr", "delattr", "set_attributes", "wrap_method"}
_BY_NAME = {*_FOR_GOOD, "getattr", "hasattr", "replaced_attributes"}
_OTHERS = {
    "Python": "__dict__ _exit unfreeze error update itemsize",
    "torch": "_parameters _buffers _modules set_num_threads capture_begin capture_end replay",
    "transformers": "quantization_config classifier_from_token tie_word_embeddings",
    "lm-evaluation-harness": "LLM",
    "ours, on vLLM's parameters": "suffix",
    "vllm-ascend": "custom_op comm_group",
}
_NOT_VLLMS = {name for names in _OTHERS.values() for name in names.split()}


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__") and "brevitas" not in name


def _is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def _is_call_of(node: ast.AST, names: Collection[str]) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in names


def _assigned(statement: ast.stmt) -> list[str]:
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _own_attributes(tree: ast.AST) -> Iterator[str]:
    """The data attributes of the classes that a file defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            yield from (name for statement in node.body for name in _assigned(statement))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * _is_self(node.value)


def imported_from_vllm(tree: ast.AST) -> Iterator[tuple[ast.ImportFrom, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith("vllm."):
            yield from ((node, f"{node.module}:{alias.name}") for alias in node.names)


def _modules_named(tree: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """vLLM's modules in a plain `import`, or in a string as for `import_module`."""
    for node in ast.walk(tree):
        name = node.name if isinstance(node, ast.alias) else getattr(node, "value", None)
        if isinstance(name, str) and re.fullmatch(r"vllm(\.\w+)+", name):
            yield node, name


def _names_as_strings(node: ast.AST) -> Iterator[ast.AST]:
    """Constants and keywords that name an attribute, as in `getattr` or an object's `vars`."""
    if isinstance(node, ast.Subscript) and _is_call_of(node.value, ["vars"]):
        yield node.slice
    elif isinstance(node, ast.Call) and _is_call_of(node, _BY_NAME):
        yield from (*node.args[1:2], *node.keywords)
    elif isinstance(node, ast.Call) and _is_call_of(getattr(node.func, "value", node), ["vars"]):
        yield from (*node.args[:1], *node.keywords)


def _private_overrides(tree: ast.AST, read: Collection[str]) -> Iterator[tuple[ast.AST, str]]:
    """A private member that we never read is there for vLLM to read."""
    theirs = {path.rpartition(":")[2] for _, path in imported_from_vllm(tree)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and theirs & set(map(ast.unparse, node.bases)):
            for member in node.body:
                names = [member.name] if isinstance(member, ast.FunctionDef) else _assigned(member)
                yield from ((member, x) for x in names if _is_private(x) and x not in read)


def _methods(tree: ast.AST) -> Iterator[str]:
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return (x.name for node in classes for x in node.body if isinstance(x, ast.FunctionDef))


class Linter:
    def __init__(self, trees: Collection[ast.AST]) -> None:
        """`trees` are all the files whose classes the code inside an engine uses."""
        self._attributes = {name for tree in trees for name in _own_attributes(tree)}
        self._methods = {name for tree in trees for name in _methods(tree)}
        self._declared = {contract.name for contract in CONTRACTS}
        nodes = (node for tree in trees for node in ast.walk(tree))
        self._read = {x.attr for x in nodes if isinstance(x, ast.Attribute) and _is_self(x.value)}

    def _is_ours(self, name: str) -> bool:
        return name in self._attributes or name in _NOT_VLLMS or "brevitas" in name

    def _of_attribute(self, node: ast.Attribute, in_file: Collection[str]) -> str | None:
        name, is_own = node.attr, _is_self(node.value)
        is_inherited = is_own and (name in self._attributes or name in self._methods)
        if _is_private(name) and not (name in in_file or name in _NOT_VLLMS or is_inherited):
            return f"{name} is private. Use it through a contract."
        if isinstance(node.ctx, ast.Store) and not (is_own or self._is_ours(name)):
            return f"{name} is set unchecked. Use `set_attributes`, or a contract."
        return None

    def _of_string(self, node: ast.AST, in_file: Collection[str]) -> str | None:
        if isinstance(node, ast.JoinedStr):
            return "A name that is put together can have no contract."
        name = node.arg if isinstance(node, ast.keyword) else getattr(node, "value", None)
        if not isinstance(name, str) or name in in_file:
            return None
        if _is_private(name):
            return f"{name} is private. Use it through a contract."
        is_known = self._is_ours(name) or name in self._declared or name in self._methods
        return None if is_known else f"{name} has no contract."

    def _problems(self, tree: ast.AST) -> Iterator[tuple[ast.AST, str | None]]:
        in_file = {*_own_attributes(tree), *_methods(tree)}
        imports = list(imported_from_vllm(tree))
        for statement, path in (*imports, *_modules_named(tree)):
            if any(map(_is_private, path.replace(":", ".").split("."))):
                yield statement, f"{path} is private. Use it through a contract."
        theirs = {path.rpartition(":")[2] for _, path in imports}
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            if _is_call_of(call, _FOR_GOOD) and (owner := ast.unparse(call.args[0])) in theirs:
                yield call, f"This patches {owner}. Do that through a contract."
        for member, name in _private_overrides(tree, self._read):
            if name not in self._declared:
                yield member, f"{name} overrides a private name, and has no contract."
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                yield node, self._of_attribute(node, in_file)
            yield from ((x, self._of_string(x, in_file)) for x in _names_as_strings(node))

    def violations(self, tree: ast.AST) -> list[str]:
        return [f"{getattr(x, 'lineno', 0)}: {text}" for x, text in self._problems(tree) if text]


def source_trees() -> dict[str, ast.Module]:
    """By their paths in the package."""
    files = sorted(PACKAGE.rglob("*.py"))
    return {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_bytes()) for file in files}


def main() -> int:
    trees = source_trees()
    used = (*_INSIDE_AN_ENGINE, "kernels/", "lockstep/recordings/recording.py")
    linter = Linter([tree for path, tree in trees.items() if path.startswith(used)])
    found = [
        f"{PACKAGE.name}/{path}:{violation}"
        for path, tree in trees.items()
        if path.startswith(_INSIDE_AN_ENGINE)
        for violation in linter.violations(tree)
    ]
    print(*found or [f"All uses of vLLM are among its {len(CONTRACTS)} contracts."], sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
