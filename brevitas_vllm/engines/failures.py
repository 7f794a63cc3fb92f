"""Carries an error from an engine's processes to the caller, as data.

vLLM does not pass a worker's exception on. So each worker writes its own to a folder, and the
engine server reads them there once the engine has failed.
"""

import errno
import json
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import wraps
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import EngineError, NoBackendError, RefusedError, WorkerError
from ..utils.secrets import hidden
from ..utils.temporary_disk import ENGINE_BYTES, no_room

# The engine server sets this variable for its workers.
FOLDER_VARIABLE = "_BREVITAS_VLLM_FAILURES"
_LOG_LINES = 30
# vLLM raises these as built-in exceptions, with its reasons.
_NO_BACKEND = re.compile(
    r"No (valid (attention|MLA prefill)|Unquantized MoE) backend .*"
    r"|No \w+ MoE backend supports the deployment configuration.*"
    r"|Failed to find a kernel that can implement .*"
    r"|Forced \w+ kernel \w+ is not supported.*"
    r"|Quantization scheme is not supported for the current GPU.*"
    r"|ChunkGatedDeltaRuleFunction does not support float32.*"
)


@dataclass(frozen=True)
class EngineFailure:
    message: str
    refused: bool = False
    # A worker's exception is the cause. The server's only says that a worker has failed, so the
    # end of the log goes with it.
    needs_log: bool = False
    refusal_key: str | None = None

    def error(self, log: str, problem: str = "failed") -> Exception:
        if self.refused:
            return RefusedError(hidden(self.message), self.refusal_key)
        if lack := _NO_BACKEND.search(hidden(self.message)):
            return NoBackendError(f"vLLM cannot run this model here: {lack[0]}")
        lines = [f"The engine {problem}:", *self.message.splitlines()]
        if self.needs_log and log.strip():
            lines += ["The end of its log:", *log.splitlines()[-_LOG_LINES:]]
        return (EngineError if self.needs_log else WorkerError)(hidden("\n".join(lines)))


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    # vLLM's configs are pydantic models, which wrap any ValueError that a validator raises.
    details = error.errors() if isinstance(error, ValidationError) else []
    for cause in (error.__cause__, *(each.get("ctx", {}).get("error") for each in details)):
        if isinstance(cause, BaseException):
            yield from _with_causes(cause)


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    where = "".join(f" (in {f.name}, {Path(f.filename).name}:{f.lineno})" for f in frames)
    return f"{type(error).__name__}: {error}{where}"


def _is_of_a_full_temporary_disk(error: BaseException) -> bool:
    """The error of a failed write names no file, so the disk has to tell."""
    if not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return False
    folder = tempfile.gettempdir()
    if error.filename:
        return str(error.filename).startswith(folder)
    return shutil.disk_usage(folder).free < ENGINE_BYTES


def failure_of(error: BaseException, *, needs_log: bool = False) -> EngineFailure:
    errors = list(_with_causes(error))
    if refusal := next((each for each in errors if isinstance(each, RefusedError)), None):
        return EngineFailure(str(refusal), refused=True, refusal_key=refusal.key)
    if full := next(filter(_is_of_a_full_temporary_disk, errors), None):
        return EngineFailure(str(no_room(_describe(full))), refused=True)
    return EngineFailure("\n".join(map(_describe, errors)), needs_log=needs_log)


def reporting_failures(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a worker's method. Its exception is written down, and then raised as before."""

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            # vLLM may end this process at any moment, so the file appears only once it is whole.
            file = Path(os.environ[FOLDER_VARIABLE], str(os.getpid()))
            # A worker on another machine has no such folder, and its log has to tell.
            with suppress(FileNotFoundError):
                file.write_text(json.dumps(asdict(failure_of(error))), encoding="utf-8")
                file.replace(file.with_suffix(".json"))
            raise

    return call


def engine_failure(error: Exception, folder: Path, deaths: Sequence[str]) -> EngineFailure:
    """Why an engine failed, given the server's own exception and the workers that died."""
    files = sorted(folder.glob("*.json"), key=lambda file: file.stat().st_mtime_ns)
    workers = [EngineFailure(**json.loads(file.read_bytes())) for file in files]
    own = failure_of(error, needs_log=True)
    if refusal := next((each for each in (*workers, own) if each.refused), None):
        return refusal
    messages = [*deaths, *(each.message for each in workers or [own])]
    return EngineFailure("\n".join(dict.fromkeys(messages)), needs_log=bool(deaths) or not workers)
