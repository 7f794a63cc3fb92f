"""Engines across two nodes, and what is left of one that hangs or is interrupted."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.engines.node import Node, answers
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.errors import EngineError
from brevitas_vllm.exporting.live.quant_model import QuantModel
from brevitas_vllm.exporting.live.reference import live_reference
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.verification.run import run_lockstep
from brevitas_vllm.verification.setup import Setup

ARGUMENTS = {
    "worker_extension_cls": "tests.support.faults.SaysWhereItIs",
    "kv_cache_memory_bytes": 1 << 26,
}


def places(folder):
    """The process, its parent and the model's folder, for each rank."""
    return [(folder / rank).read_text().split(maxsplit=2) for rank in "01"]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def two_nodes():
    with Engines(600, other_nodes=[[sys.executable]]) as engines:
        yield engines


@pytest.mark.full
def test_two_nodes_are_exact_without_a_shared_folder(two_nodes, model, exported, tmp_path):
    reference = live_reference(QuantModel(model), Checkpoint(exported))
    where = {"engine_args": ARGUMENTS, "environment": {"PLACES": str(tmp_path)}}
    outcome = run_lockstep(two_nodes, reference, Setup(exported, 2, **where))
    assert {rank for finding in outcome.findings for rank in finding.ranks} == {0, 1}
    assert [finding for finding in outcome.findings if not finding.ok] == []
    first, second = places(tmp_path)
    assert first[1] != second[1]
    assert first[2] == str(exported) != second[2]


@pytest.mark.full
def test_a_hung_rank_on_another_node_leaves_no_process(two_nodes, exported, tmp_path, monkeypatch):
    assert two_nodes.platform
    monkeypatch.setattr(two_nodes, "_timeout", 25)
    environment = {"PLACES": str(tmp_path), "HANGING_RANK": "1"}
    job = Job(str(exported), "bfloat16", 2, just(Request([5])), ARGUMENTS, environment)
    with pytest.raises(EngineError, match="gave no answer in 25 seconds"):
        two_nodes.run(job)
    wait_for(lambda: all(has_ended(pid) for place in places(tmp_path) for pid in place[:2]))


@pytest.mark.full
def test_ctrl_c_stops_every_worker(exported):
    command = [Path(sys.executable).with_name("brevitas-vllm"), "verify", exported, "--tp=2"]
    # A shell starts a background job with SIGINT ignored, and the command would inherit that.
    command = ["env", "--default-signal=INT", *command]
    run = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    parent = psutil.Process(run.pid)
    # These are the supervisor, the engine server and the workers.
    wait_for(lambda: run.poll() is not None or len(parent.children(recursive=True)) >= 5)
    started = parent.children(recursive=True)
    os.killpg(run.pid, signal.SIGINT)
    assert "Traceback" not in run.communicate(timeout=120)[1]
    assert run.returncode == 130
    wait_for(lambda: all(has_ended(process.pid) for process in started))


@pytest.mark.parametrize("script", ["echo Welcome; cat > /dev/null", "sleep 4"])
def test_a_node_that_stalls_inside_a_message_is_given_up(script):
    node = Node(["sh", "-c", script], {}, timeout=1)
    with pytest.raises(EngineError, match="stalled"), closing(node):
        node.send(bytes(1 << 23)), answers([node], 60, print)
