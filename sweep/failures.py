"""Says in one line why a run failed, and whose failure that is."""

import ast
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import brevitas_vllm
from brevitas_vllm.errors import EngineError, RefusedError
from brevitas_vllm.utils.text import printable

from .results import Outcome

_OURS = Path(brevitas_vllm.__file__).parent
_LONGEST_CAUSE = 400
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in ')
# An `EngineError` ends each of the engine's exceptions with its innermost frame.
_RAISED_AT = re.compile(r" \(in (\S+), (\S+):(\d+)\)$", re.MULTILINE)
_FOLDERS = re.compile(r"(?<![\w.:/)\]])/(?:[\w.@+-]+/)+")


@dataclass(frozen=True)
class Failure:
    kind: Literal["refusal", "our exception", "other exception", "findings"]
    cause: str


def one_line(text: str) -> str:
    """Of each absolute path, only the last part stays."""
    line = printable(" ".join(_FOLDERS.sub("", text).split()))
    if len(line) <= _LONGEST_CAUSE:
        return line
    # An exception's place is at its end.
    return f"{line[: _LONGEST_CAUSE - 85]} ... {line[-80:]}"


def _innermost_is_ours(files: list[str]) -> bool:
    """An error inside torch is that of its caller."""
    callers = [Path(file) for file in files if "torch" not in Path(file).parts]
    return bool(callers) and callers[-1].is_relative_to(_OURS)


def _we_define(function: str, file: str, line: int) -> bool:
    """vLLM has files and functions of the same names as ours, so the line must fit too."""
    return any(
        isinstance(node, ast.FunctionDef)
        and node.name == function
        and node.lineno <= line <= (node.end_lineno or 0)
        for path in _OURS.rglob(file)
        for node in ast.walk(ast.parse(path.read_bytes()))
    )


def _engine_failure(message: str, log: str) -> Failure:
    said = message.partition("The end of its log:")[0].removeprefix("The engine failed:")
    if not (raised := _RAISED_AT.search(said)):
        return Failure("other exception", one_line(said))
    function, file, line = raised.groups()
    is_ours = _we_define(function, file, int(line))
    # If the log has the whole traceback, it also shows who called torch.
    for printed in log.split("Traceback (most recent call last)"):
        frames = _FRAME.findall(printed)
        if frames and (Path(frames[-1][0]).name, frames[-1][1]) == (file, line):
            is_ours = _innermost_is_ours([path for path, _ in frames])
            break
    cause = one_line(said[: raised.end()])
    # The platform raises this on purpose, and it is the same for a float model.
    is_ours &= "The reference platform lacks" not in cause
    return Failure("our exception" if is_ours else "other exception", cause)


def failure_of(error: Exception, engine_log: str = "") -> Failure:
    if isinstance(error, RefusedError):
        return Failure("refusal", one_line(str(error)))
    if isinstance(error, EngineError):
        return _engine_failure(str(error), engine_log)
    frames = traceback.extract_tb(error.__traceback__)
    is_ours = _innermost_is_ours([frame.filename for frame in frames])
    where = "".join(f" (in {f.name}, {Path(f.filename).name}:{f.lineno})" for f in frames[-1:])
    cause = one_line(f"{type(error).__name__}: {error}{where}")
    return Failure("our exception" if is_ours else "other exception", cause)


def classify(failure: Failure | None, control: Callable[[], Failure | None]) -> tuple[Outcome, str]:
    """`control` runs the float model. It is called only if the outcome depends on it."""
    if failure is None:
        return Outcome.PASSED, ""
    if failure.kind == "refusal":
        return Outcome.REFUSED, failure.cause
    if failure.kind == "our exception":
        return Outcome.CRASHED, failure.cause
    # Whoever is at fault, a user would get other values than Brevitas evaluated.
    if failure.kind == "findings":
        return Outcome.WRONG, failure.cause
    in_float = control()
    # Our own refusal of the float model shows nothing about vLLM or the platform.
    if in_float is None or in_float.kind == "refusal":
        return Outcome.CRASHED, failure.cause
    if in_float.kind == "our exception":
        return Outcome.CRASHED, f"In the float control: {in_float.cause}"
    return Outcome.FAILS_IN_FLOAT, in_float.cause
