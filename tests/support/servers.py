"""Runs `vllm serve` on loopback."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from brevitas_vllm.engines import LOCAL_ONLY
from brevitas_vllm.utils.patching import replaced_attributes
from tests.support import quick_serve

ENVIRONMENT = (
    os.environ | LOCAL_ONLY | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
)
_TINY_ENVIRONMENT = {
    "BREVITAS_VLLM_PLATFORM": "reference",
    "OMP_NUM_THREADS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


class ServerEndedError(AssertionError):
    """The server's process ended before it listened."""


def _wait_until_listening(port, is_alive):
    for _ in range(6000):
        if not is_alive():
            raise ServerEndedError("the server ended")
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)


def _kill_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


@contextmanager
def serving(command, port, folder=None, **environment):
    server = subprocess.Popen(
        command, cwd=folder, env=ENVIRONMENT | environment, start_new_session=True
    )
    try:
        _wait_until_listening(port, lambda: server.poll() is None)
        yield
    finally:
        _kill_group(server.pid)
        server.wait()


@contextmanager
def serving_tiny(checkpoint, *flags, log=None, packages=None, **environment):
    """Yields the URL of a tiny model on the reference platform, in one thread and a small cache.

    The folder `packages` comes first on the server's Python path.
    """
    port, context = free_port(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(quick_serve.PRELOADED)
    arguments = [str(checkpoint), "--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init"]
    arguments += [f"--kv-cache-memory-bytes={1 << 26}", *flags]
    environment = ENVIRONMENT | _TINY_ENVIRONMENT | environment
    server = context.Process(target=quick_serve.serve, args=(arguments, environment, log, packages))
    # The fork server gets the path as source text, and a library may have put a `Path` there.
    with replaced_attributes(sys, path=list(map(str, sys.path))):
        server.start()
    try:
        _wait_until_listening(port, server.is_alive)
        yield f"http://127.0.0.1:{port}"
    finally:
        _kill_group(server.pid)
        server.kill()  # It may not have made its own group yet.
        server.join()
