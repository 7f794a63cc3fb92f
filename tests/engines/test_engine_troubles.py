"""An engine that is slow, hangs, has too little temporary disk, or repeats a secret."""

import resource
import shutil
import tempfile
import time
from types import SimpleNamespace

import pytest
import torch

from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.engines import pool
from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.engines.node import answers
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.errors import EngineError, RefusedError
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.lockstep.recordings.spill import SpillFile
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm.lockstep.workloads.base import Plan
from brevitas_vllm.verification.run import run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm.verification.sizes import fewest_tokens
from tests.support.slow_workers import TIMEOUT


def troubled(folder, trouble, *requests, **arguments):
    arguments |= {"worker_extension_cls": "tests.support.slow_workers.Troubled"}
    workloads = just(*requests or [Request([5], max_tokens=10)])
    return Job(str(folder), "bfloat16", 1, workloads, arguments, {"TROUBLE": trouble})


def with_short_timeout(monkeypatch):
    monkeypatch.setattr(pool, "answers", lambda nodes, _, *more: answers(nodes, TIMEOUT, *more))


@pytest.mark.full
def test_an_engine_that_loads_and_steps_outlasts_the_timeout(engines, exported, monkeypatch):
    # The first start of a model imports its code, in silence.
    engines.run(Job(str(exported), "bfloat16", 1, just(Request([5]))))
    with_short_timeout(monkeypatch)
    start = time.monotonic()
    engines.run(troubled(exported, "slow"))
    assert time.monotonic() - start > 3 * TIMEOUT
    assert "working>" not in engines.log


@pytest.mark.full
def test_an_engine_that_spins_and_logs_is_still_hung(engines, exported, monkeypatch):
    engines.run(Job(str(exported), "bfloat16", 1, just(Request([5]))))
    with_short_timeout(monkeypatch)
    with pytest.raises(EngineError, match=r"(?s)gave no answer.*still waiting for a peer"):
        engines.run(troubled(exported, "hung"))


def test_recordings_that_cannot_fit_are_refused_before_any_job(engines, exported, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=8e6, free=1e6))
    monkeypatch.setattr(engines, "run", None)
    reference = rebuilt_reference(Checkpoint(exported))
    with pytest.raises(RefusedError, match=r"1 MB are free, and the recordings .* Set TMPDIR"):
        run_lockstep(engines, reference, Setup(exported, workloads=["crowded"]))


def test_a_workload_is_handed_over_before_the_next_one_runs(engines, exported, monkeypatch):
    events, workloads = [], dict.fromkeys("ab", just(Request([5]))[""])
    monkeypatch.setattr(engines, "progress", events.append)
    engines.run(
        Job(str(exported), "bfloat16", 1, workloads), lambda x, _: events.append(x.workload)
    )
    assert events[1:] == ["Running the workload a", "a", "Running the workload b", "b"]


def test_a_shared_prefix_counts_once():
    requests = [Request([1, 2, 3], max_tokens=2), Request([9]), Request([1, 2, 4], max_tokens=1)]
    assert fewest_tokens(Plan(requests, ())) == 4 + 4 + 1


def test_a_full_temporary_disk_is_refused_before_any_process_starts(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=8e6, free=8e6))
    monkeypatch.delattr(pool, "Node")
    with pytest.raises(RefusedError, match=f"{tempfile.gettempdir()} .* 8 MB are free.* TMPDIR"):
        assert Engines().platform


def test_a_write_that_fails_in_the_buffer_names_tmpdir_too():
    file, limits = SpillFile(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(RefusedError, match="Set TMPDIR"):
            file.append(torch.ones(8, 8))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        file.close()


@pytest.mark.full
def test_the_log_in_an_error_has_no_token(engines, exported):
    with pytest.raises(EngineError, match=r"fetching with \[hidden\]") as raised:
        engines.run(troubled(exported, "leak", hf_token="a-token-in-a-log"))
    assert "a-token-in-a-log" not in str(raised.value)
