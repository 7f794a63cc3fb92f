"""Runs real vLLM engines in a process of their own, and brings their recordings back.

The caller's process never imports vLLM, so its environment stays as it is, and an engine that
fails or hangs takes only its own processes down.
"""

import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing import Pipe
from typing import Any, Self

from .errors import EngineError, RefusedError
from .lockstep.job import Job, Platform, Result

# vLLM otherwise reports usage, probes a public address and listens on every interface.
LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_LOG_LINES = 30


class Engines:
    """Starts one engine for each job. Importing vLLM is slow, so jobs share a host process."""

    def __init__(self, timeout: float = 3600, environment: Mapping[str, str] | None = None) -> None:
        """`environment` is for variables that are read on import. A job can set any others."""
        self._timeout, self._environment = timeout, environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self.log = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        if importlib.util.find_spec("vllm") is None:
            raise RefusedError(
                "vLLM is not installed. Install the `serve` extra, or your own build."
            )
        environment = {
            **LOCAL_ONLY,
            **os.environ,
            **self._environment,
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTHONUNBUFFERED": "1",
        }
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace")  # noqa: SIM115
        self._read_to = 0
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.serving.host", str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._platform: Platform = self._receive()

    def _receive(self) -> Any:
        assert self._process is not None
        deadline = time.monotonic() + self._timeout
        answer, problem = None, "failed"
        # Workers inherit the pipe, so the host's death does not close it.
        while not self._connection.poll(0.2) and self._process.poll() is None:
            if time.monotonic() > deadline:
                problem = f"gave no answer in {self._timeout:g} seconds"
                break
        if self._connection.poll():
            with contextlib.suppress(EOFError):
                answer = self._connection.recv()
        self._output.seek(self._read_to)
        self.log = self._output.read()
        self._read_to = self._output.tell()
        if answer is None:
            self.close()
            raise _explain(self.log, problem)
        return answer

    @property
    def platform(self) -> Platform:
        if self._process is None:
            self._start()
        return self._platform

    def run(self, job: Job) -> Result:
        if (devices := self.platform.devices) is not None and job.tp > devices:
            raise RefusedError(f"TP {job.tp} needs {job.tp} devices; vLLM finds {devices}.")
        self._connection.send(job)
        result: Result = self._receive()
        return result

    def close(self) -> None:
        if self._process is None:
            return
        self._connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._output.close()
        self._process = None


def _explain(log: str, problem: str) -> Exception:
    """vLLM does not pass a worker's exception on, so the cause is read from the log."""
    refusal = re.search(r"(?:RefusedError:|Value error,) (.*?)(?: \[type=.*)?$", log, re.MULTILINE)
    if refusal:
        return RefusedError(refusal[1])
    causes = dict.fromkeys(re.findall(r"\b\w*(?:Error|Exception): .*", log))
    lines = list(causes) or log.splitlines()
    return EngineError("\n".join([f"The engine {problem}:", *lines[-_LOG_LINES:]]))
