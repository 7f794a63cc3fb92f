"""The caller's connection to the engine server on one machine."""

import contextlib
import math
import os
import shlex
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from ..errors import EngineError
from ..utils.secrets import hidden, remember
from .failures import EngineFailure
from .heartbeat import MARK
from .job import Progress

_SECONDS_TO_END = 30
_SECONDS_BETWEEN_LOOKS = 1


class Node:
    def __init__(
        self, python: Sequence[str], environment: Mapping[str, str], timeout: float
    ) -> None:
        """`python` is the command that starts Python on that machine."""
        remember([python, environment])
        self._command = shlex.join(python)
        ours, theirs = socket.socketpair()
        # These timeouts are for a node that stalls in the middle of a message.
        for option in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(timeout), 0))
        self.connection: Connection[Any, Any] = Connection(ours.detach())
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._unread, self._read_to = bytearray(), 0
        with theirs:
            self._process = subprocess.Popen(
                [*python, "-P", "-m", f"{__package__}.supervisor"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._output,
                start_new_session=True,
            )
        self.send(dict(environment))

    def send(self, message: object) -> None:
        # If the server has died, `receive` will say why.
        with self._not_stalling(), contextlib.suppress(ConnectionError):
            self.connection.send(message)

    def receive(self) -> Any:
        try:
            with self._not_stalling():
                answer = self.connection.recv()
        except (EOFError, OSError):
            answer = EngineFailure("Its process has ended.", needs_log=True)
        if isinstance(answer, EngineFailure):
            where = "" if self._command == shlex.quote(sys.executable) else f" on `{self._command}`"
            raise answer.error(self.new_log(), f"failed{where}")
        return answer

    @contextlib.contextmanager
    def _not_stalling(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise EngineError(
                f"`{hidden(self._command)}` has stalled in the middle of a message. It hangs, or "
                "it prints something of its own to standard output, such as a login banner."
            ) from None

    def has_worked(self) -> bool:
        """Whether a heartbeat has come since this was last asked."""
        file = self._output.fileno()
        new = os.pread(file, os.fstat(file).st_size - self._read_to, self._read_to)
        self._read_to += len(new)
        self._unread += new.replace(MARK, b"")
        return MARK in new

    def new_log(self) -> str:
        self.has_worked()
        log, self._unread = self._unread.decode(errors="replace"), bytearray()
        return hidden(log)

    def close(self) -> None:
        self.connection.close()
        try:
            self._process.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:  # such as ssh to a machine that is gone
            self._process.kill()
            self._process.wait()
        self._output.close()


def answers(
    nodes: Sequence[Node], timeout: float, progress: Callable[[str], None], count: int = 1
) -> list[Any]:
    """An answer from each of the first `count` nodes.

    It raises as soon as any node fails, since the others would wait.
    `timeout` is how long all may be silent. Any message or heartbeat begins it again.
    """
    deadline = time.monotonic() + timeout
    received: dict[Any, Any] = {}
    while any(node.connection not in received for node in nodes[:count]):
        waiting = {node.connection: node for node in nodes if node.connection not in received}
        ready = wait(list(waiting), _SECONDS_BETWEEN_LOOKS)
        have_worked = [node.has_worked() for node in nodes]
        if ready or any(have_worked):
            deadline = time.monotonic() + timeout
        elif time.monotonic() > deadline:
            logs = "".join(node.new_log() for node in nodes)
            raise EngineFailure("", needs_log=True).error(
                logs, f"gave no answer in {timeout:g} seconds, and neither loaded nor stepped"
            )
        for own in filter(ready.__contains__, waiting):
            if isinstance(answer := waiting[own].receive(), Progress):
                progress(answer.text)
            else:
                received[own] = answer
    return [received[node.connection] for node in nodes[:count]]
