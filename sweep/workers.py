"""Runs the trials in worker processes, and replaces a worker that dies."""

import multiprocessing
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeAlias

from .results import Outcome, Result

_ENGINE_TIMEOUT, _SECONDS_TO_END = 180, 30
Pipe: TypeAlias = "Connection[Any, Any]"


def serve(logs: Path, pipe: Pipe) -> None:
    """Answers each model type with its result. The types share one engine server."""
    # Only a worker needs these, and Brevitas takes seconds to import.
    import transformers

    from brevitas_vllm.engines.pool import Engines

    with warnings.catch_warnings(action="ignore"):
        from .trial import run_trial

    # On Ctrl-C, the sweep ends its workers itself.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with Engines(_ENGINE_TIMEOUT) as engines, suppress(EOFError, ConnectionError):
        while True:
            model_type = pipe.recv()
            pipe.send(run_trial(engines, model_type, logs / f"{model_type}.log"))


class _Worker:
    def __init__(self, target: Callable[[Pipe], None]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=target, args=(theirs,))
        self._process.start()
        theirs.close()

    def send(self, model_type: str) -> None:
        self.model_type = model_type
        # If the worker has died, `receive` will say so.
        with suppress(ConnectionError):
            self.pipe.send(model_type)

    def receive(self) -> Result:
        try:
            result: Result = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            self.pipe.close()
            return Result(Outcome.CRASHED, f"The worker died (exit code {self._process.exitcode}).")
        return result

    def end(self, patience: float = 0) -> None:
        """An idle worker ends by itself. Either way, its engine server follows it."""
        self.pipe.close()
        self._process.join(patience)
        self._process.terminate()
        self._process.join()


def run_all(
    types: Sequence[str], jobs: int, target: Callable[[Pipe], None]
) -> Iterator[tuple[str, Result]]:
    """Yields each result as it comes. `target` is what a worker runs."""
    waiting = list(types)
    busy: dict[Any, _Worker] = {}

    def assign(worker: _Worker) -> None:
        busy[worker.pipe] = worker
        worker.send(waiting.pop(0))

    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                assign(_Worker(target))
            pipe = wait(list(busy))[0]
            worker = busy[pipe]
            yield worker.model_type, worker.receive()
            if waiting and not worker.pipe.closed:
                assign(worker)
            else:
                busy.pop(pipe).end(_SECONDS_TO_END)
    finally:
        for worker in busy.values():
            worker.end()
