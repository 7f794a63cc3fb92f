"""Runs `vllm serve` on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from brevitas_vllm.engines import LOCAL_ONLY

ENVIRONMENT = (
    os.environ | LOCAL_ONLY | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@contextmanager
def serving(command, port, folder=None, **environment):
    server = subprocess.Popen(
        command, cwd=folder, env=ENVIRONMENT | environment, start_new_session=True
    )
    try:
        for _ in range(1200):
            assert server.poll() is None, "the server ended"
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.5)
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
