"""Runs a host on this machine, and ends all its processes once the caller hangs up or dies.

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

from . import LOCAL_ONLY


def _end(host: "subprocess.Popen[bytes]") -> None:
    """Python's resource tracker outlives SIGTERM, and then frees vLLM's shared memory."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(host.pid, signal.SIGTERM)
        for _ in range(20):
            time.sleep(0.05)
            host.poll()
            os.killpg(host.pid, 0)
        os.killpg(host.pid, signal.SIGKILL)
    host.wait()


def _keep(scratch: str) -> None:
    requests, answers = Connection(os.dup(0)), os.dup(1)
    environment = {**LOCAL_ONLY, **os.environ, **requests.recv(), "TMPDIR": scratch}
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONUNBUFFERED": "1"}
    environment["PYTHONFAULTHANDLER"] = "1"  # so that the log tells of a kernel's segfault
    pipes = requests.fileno(), answers
    host = subprocess.Popen(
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
        while host.poll() is None and not hang_up.poll(200):
            pass
    finally:
        _end(host)


if __name__ == "__main__":
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: sys.exit(1))
    # vLLM leaves sockets and files behind for each engine.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _keep(folder)
