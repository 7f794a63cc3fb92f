"""Starts one engine for each job, on this machine or across several."""

import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ..errors import RefusedError, WorkerError
from ..lockstep.engine_run import EngineRun
from ..lockstep.spill import MappedFile
from ..utils.secrets import remember, remember_file
from ..utils.temporary_disk import ENGINE_BYTES, check_room
from ..vllm_compat.versions import require_vllm
from . import LOCAL_ONLY
from .job import Job, JobResult, PackedResult, Platform
from .node import Node, answers

_Result = TypeVar("_Result")


@contextmanager
def _rendezvous() -> Iterator[tuple[str, int]]:
    """A store for the ranks to meet at. torch's own would listen on every interface."""
    address = (LOCAL_ONLY | dict(os.environ))["VLLM_HOST_IP"]
    family = socket.getaddrinfo(address, 0)[0][0]
    with socket.create_server((address, 0), family=family) as listener:
        port = listener.getsockname()[1]
        store = TCPStore(address, port, is_master=True, master_listen_fd=os.dup(listener.fileno()))
        yield address, store.port


def _unpacked(packed: PackedResult) -> JobResult:
    by_rank = []
    for data, path in packed.recordings:
        file = MappedFile(Path(path))
        # The disk space is then freed as soon as nobody has a tensor from the file.
        Path(path).unlink()
        by_rank.append([replace(recording, file=file) for recording in file.from_bytes(data)])
    ran = {name: each for name, each in packed.requests.items() if not isinstance(each, str)}
    runs = {
        name: EngineRun(recordings, requests, name, logprobs_mode=packed.facts.logprobs_mode)
        for (name, requests), *recordings in zip(ran.items(), *by_rank, strict=True)
    }
    left_out = {name: each for name, each in packed.requests.items() if isinstance(each, str)}
    return JobResult(packed.facts, runs, left_out, packed.script_result)


class Engines:
    """Importing vLLM is slow, so jobs share an engine server on each machine."""

    def __init__(
        self,
        timeout: float = 3600,
        environment: Mapping[str, str] | None = None,
        other_nodes: Sequence[Sequence[str]] = (),
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        """An engine counts as hung once it has neither loaded nor stepped for `timeout` seconds.

        `environment` is for variables that are read on import. A job can set any others.
        Each of `other_nodes` is a command that starts Python on another machine.
        """
        self._timeout, self._environment = timeout, environment or {}
        self._pythons = [[sys.executable], *other_nodes]
        self._nodes: list[Node] = []
        self.log, self.progress = "", progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _closing_on_failure(self, *, keep_if_orderly: bool = False) -> Iterator[None]:
        """A failure can leave vLLM in any state, so the next job gets new engine servers."""
        try:
            yield
        except (RefusedError, WorkerError):
            if not keep_if_orderly:
                self.close()
            raise
        except BaseException:
            self.close()
            raise

    def _answers(self, nodes: Sequence[Node]) -> list[Any]:
        received = answers(nodes, self._timeout, self.progress)
        self.log = "".join(node.new_log() for node in nodes)
        return received

    def _start(self) -> Platform:
        require_vllm()
        check_room(ENGINE_BYTES, "an engine needs at least")
        with self._closing_on_failure():
            for python in self._pythons:
                self._nodes.append(Node(python, self._environment, self._timeout))
            platforms: list[Platform] = self._answers(self._nodes)
            first, *others = platforms
            if unlike := next((other for other in others if str(other) != str(first)), None):
                raise RefusedError(f"This machine has {first}, but another node has {unlike}.")
        return first

    @cached_property
    def platform(self) -> Platform:
        return self._start()

    def nodes_for(self, ranks: int) -> int:
        """vLLM needs the same number of ranks on each node. Other sizes run on this node alone."""
        return 1 if ranks % len(self._pythons) else len(self._pythons)

    def lack_of_devices(self, ranks: int) -> str | None:
        devices, needed = self.platform.devices, ranks // self.nodes_for(ranks)
        if devices is None or needed <= devices:
            return None
        return f"{ranks} ranks need {needed} devices here; vLLM finds {devices}"

    def _run_across(self, job: Job) -> PackedResult:
        first, *others = self._nodes
        with _rendezvous() as (address, port):
            # As under torchrun, the first rank then joins our store, and opens none of its own.
            environment = {"MASTER_ADDR": address, "MASTER_PORT": str(port), **job.environment}
            environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            place = {"master_addr": address, "master_port": port, "nnodes": len(self._nodes)}
            for rank, node in enumerate(self._nodes):
                arguments = {**job.engine_args, **place, "node_rank": rank}
                node.send(replace(job, engine_args=arguments, environment=environment))
            for node in others:
                for file in filter(Path.is_file, Path(job.folder).rglob("*")):
                    node.send((file.relative_to(job.folder), file.read_bytes()))
                node.send(None)
            result: PackedResult = self._answers([first, *others])[0]
        for node in others:
            node.send("done")
        return result

    def run(self, job: Job) -> JobResult:
        remember([job.engine_args, job.environment])
        if job.config:
            remember_file(job.config.path)
        ranks = job.tp * job.engine_args.get("pipeline_parallel_size", 1)
        if lack := self.lack_of_devices(ranks):
            raise RefusedError(f"{lack}.")
        if not self._nodes:
            self._start()
        if self.nodes_for(ranks) > 1:
            with self._closing_on_failure():
                return _unpacked(self._run_across(job))
        return _unpacked(self._ask_this_node(job))

    def _ask_this_node(self, question: Job | Callable[[], Any]) -> Any:
        # On one node, vLLM ends its workers in good order after a refusal or their own exception.
        with self._closing_on_failure(keep_if_orderly=True):
            self._nodes[0].send(question)
            return self._answers(self._nodes[:1])[0]

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Runs it in the engine server, which has imported vLLM. Pickle must be able to name it."""
        if not self._nodes:
            self.platform = self._start()
        result: _Result = self._ask_this_node(function)
        return result

    def close(self) -> None:
        while self._nodes:
            self._nodes.pop().close()
