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
from ..lockstep.recordings.engine_run import EngineRun
from ..lockstep.recordings.spill import MappedFile
from ..lockstep.workloads.base import EngineFacts
from ..utils.secrets import remember, remember_file
from ..utils.temporary_disk import ENGINE_BYTES, check_room
from ..vllm_compat.versions import require_vllm
from . import LOCAL_ONLY
from .job import Job, JobResult, Platform, RecordedWorkload
from .node import Node, answers

_Result = TypeVar("_Result")
OnRun = Callable[[EngineRun, EngineFacts], None]


@contextmanager
def _rendezvous() -> Iterator[tuple[str, int]]:
    """A store for the ranks to meet at. torch's own would listen on every interface."""
    address = (LOCAL_ONLY | dict(os.environ))["VLLM_HOST_IP"]
    family = socket.getaddrinfo(address, 0)[0][0]
    with socket.create_server((address, 0), family=family) as listener:
        port = listener.getsockname()[1]
        store = TCPStore(address, port, is_master=True, master_listen_fd=os.dup(listener.fileno()))
        yield address, store.port


def _unpacked(recorded: RecordedWorkload, job: Job) -> EngineRun:
    recordings = []
    for data, path in recorded.recordings:
        file = MappedFile(Path(path))
        # The disk space is then freed as soon as nobody has a tensor from the file.
        Path(path).unlink()
        recordings.append(replace(file.from_bytes(data), file=file))
    mode = recorded.facts.logprobs_mode
    return EngineRun(recordings, recorded.requests, recorded.name, job.sampling, mode)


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

    def _answers(self, nodes: Sequence[Node], count: int = 1) -> list[Any]:
        received = answers(nodes, self._timeout, self.progress, count)
        self.log += "".join(node.new_log() for node in nodes)
        return received

    def _start(self) -> Platform:
        require_vllm()
        check_room(ENGINE_BYTES, "an engine needs at least")
        with self._closing_on_failure():
            for python in self._pythons:
                self._nodes.append(Node(python, self._environment, self._timeout))
            platforms: list[Platform] = self._answers(self._nodes, len(self._nodes))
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

    def _follow(self, job: Job, nodes: Sequence[Node], on_run: OnRun) -> JobResult:
        while isinstance(answer := self._answers(nodes)[0], RecordedWorkload):
            # The engine is in the middle of its job, so it can serve no other after a failure.
            with self._closing_on_failure():
                on_run(_unpacked(answer, job), answer.facts)
            nodes[0].send("go on")
        result: JobResult = answer
        return result

    def _run_across(self, job: Job, on_run: OnRun) -> JobResult:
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
            result = self._follow(job, [first, *others], on_run)
        for node in others:
            node.send("done")
        return result

    def run(self, job: Job, on_run: OnRun | None = None) -> JobResult:
        """`on_run` is given each workload before the next one runs. The result then has none."""
        runs: dict[str, EngineRun] = {}
        on_run = on_run or (lambda run, _: runs.update({run.workload: run}))
        remember([job.engine_args, job.environment])
        if job.config:
            remember_file(job.config.path)
        ranks = job.tp * job.engine_args.get("pipeline_parallel_size", 1)
        # Ray places the ranks itself, on any machine of its cluster.
        is_on_ray = job.engine_args.get("distributed_executor_backend") == "ray"
        if not is_on_ray and (lack := self.lack_of_devices(ranks)):
            raise RefusedError(f"{lack}.")
        if not self._nodes:
            self.platform = self._start()
        self.log, is_alone = "", self.nodes_for(ranks) == 1
        # On one node, vLLM ends its workers in good order after a refusal or their own exception.
        with self._closing_on_failure(keep_if_orderly=is_alone):
            if not is_alone:
                return replace(self._run_across(job, on_run), runs=runs)
            self._nodes[0].send(job)
            return replace(self._follow(job, self._nodes[:1], on_run), runs=runs)

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Runs it in the engine server, which has imported vLLM. Pickle must be able to name it."""
        if not self._nodes:
            self.platform = self._start()
        with self._closing_on_failure(keep_if_orderly=True):
            self._nodes[0].send(function)
            result: _Result = self._answers(self._nodes[:1])[0]
        return result

    def close(self) -> None:
        while self._nodes:
            self._nodes.pop().close()
