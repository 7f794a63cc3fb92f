"""Runs `vllm serve` on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from brevitas_vllm.engines import LOCAL_ONLY

ENVIRONMENT = (
    os.environ | LOCAL_ONLY | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


class ServerEndedError(AssertionError):
    """The server's process ended before it listened."""


@contextmanager
def serving(command, port, folder=None, log=None, **environment):
    server = subprocess.Popen(
        command,
        cwd=folder,
        env=ENVIRONMENT | environment,
        start_new_session=True,
        stdout=log,
        stderr=log,
    )
    try:
        for _ in range(1200):
            if server.poll() is not None:
                raise ServerEndedError("the server ended")
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.5)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextmanager
def serving_tiny(checkpoint, *flags, log=None, **environment):
    """Yields the URL of a tiny model on the reference platform, in one thread and a small cache."""
    port = free_port()
    # With -P, the script's folder does not come first on Python's path.
    command = [sys.executable, "-P", Path(__file__).with_name("quick_serve.py"), "serve"]
    command += [checkpoint, "--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init"]
    command += [f"--kv-cache-memory-bytes={1 << 26}", *flags]
    quick = {"OMP_NUM_THREADS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with serving(command, port, log=log, BREVITAS_VLLM_PLATFORM="reference", **quick | environment):
        yield f"http://127.0.0.1:{port}"
