"""Runs an engine server, and ends all its processes once the caller hangs up or dies.

The caller speaks through standard input and output, so it can be at the other end of ssh.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection

from ..utils.temporary_disk import USERS_FOLDER_VARIABLE
from . import LOCAL_ONLY

# vLLM would end a step after five minutes, however well it goes. The caller's timeout decides.
_NO_DEADLINE = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(7 * 24 * 3600)}


def _end(server: "subprocess.Popen[bytes]") -> None:
    """Sends SIGTERM first, which Python's resource tracker survives to free shared memory."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGTERM)
        for _ in range(20):
            time.sleep(0.05)
            server.poll()
            os.killpg(server.pid, 0)
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


def _supervise(scratch: str) -> None:
    requests, answers = Connection(os.dup(0)), os.dup(1)
    environment = {**LOCAL_ONLY, **_NO_DEADLINE, **os.environ, **requests.recv()}
    environment |= {"TMPDIR": scratch, USERS_FOLDER_VARIABLE: tempfile.gettempdir()}
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONUNBUFFERED": "1"}
    environment["PYTHONFAULTHANDLER"] = "1"  # so that the log tells of a kernel's segfault
    pipes = requests.fileno(), answers
    server = subprocess.Popen(
        [sys.executable, "-P", "-m", "brevitas_vllm.engines.engine_server", *map(str, pipes)],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        pass_fds=pipes,
        start_new_session=True,
    )
    hang_up = select.poll()
    hang_up.register(0, select.POLLRDHUP)
    try:
        while server.poll() is None and not hang_up.poll(200):
            pass
    finally:
        _end(server)


if __name__ == "__main__":
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: sys.exit(1))
    # vLLM leaves sockets and files behind for each engine.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _supervise(folder)
