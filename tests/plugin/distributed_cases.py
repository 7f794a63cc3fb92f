"""The cases of test_distributed.py, which runs them where there is no interface but loopback."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener
from urllib.request import Request as HttpRequest

import pytest
import torch

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.exporting.live.quant_model import QuantModel
from brevitas_vllm.exporting.live.reference import live_reference
from brevitas_vllm.lockstep.compare import lockstep
from brevitas_vllm.lockstep.recordings.requests import Request, Sampling
from brevitas_vllm.lockstep.sites.linear_calls import compare_calls
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.scripts import PROMPT, exported_model, failures_after, reload
from tests.support.servers import free_port, serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CPU = torch.device("cpu")


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run test_distributed.py."


def reference_of(exported):
    return live_reference(QuantModel(exported.model), Checkpoint(exported.folder))


SPLIT_OR_WHOLE = pytest.mark.parametrize("whole", [False, True], ids=["split", "expert-parallel"])


class TestExperts:
    """Two engines whose experts get the tokens of both, as in vLLM's offline data parallelism."""

    @pytest.fixture(scope="class")
    def replicas(self, engines):
        with Engines(timeout=600) as second:
            yield engines, second

    def run(self, replicas, folder, recorded, whole, tp=1, **more):
        shared = {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_PORT": str(free_port())}

        def run_replica(rank):
            # The prompts differ in length, but both engines must take the same number of steps.
            requests = just(Request(list(range(10 + 50 * rank, 19 + 55 * rank))))
            own = dict.fromkeys(["VLLM_DP_RANK", "VLLM_DP_RANK_LOCAL"], str(rank))
            arguments = {"enable_expert_parallel": whole, **more}
            job = Job(
                str(folder),
                "float32",
                tp,
                requests,
                arguments,
                shared | own,
                only_logits=recorded == "logits",
            )
            return replicas[rank].run(job).runs[""]

        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(run_replica, range(2)))

    @SPLIT_OR_WHOLE
    def test_each_replica_gives_the_logits_of_brevitas(self, replicas, tmp_path, whole):
        served = exported_model(tmp_path, "qwen2_moe", [SCHEMES["w8a16"]], dtype=torch.float32)
        for run in self.run(replicas, tmp_path, "logits", whole):
            findings = lockstep(reference_of(served), run, CPU, only_logits=True)
            assert findings
            assert [each for each in findings if not each.ok] == []

    @SPLIT_OR_WHOLE
    @pytest.mark.parametrize("tp", [1, 2])
    def test_each_expert_has_the_codes_of_brevitas(self, replicas, tmp_path, whole, tp):
        """Without expert parallelism, a per-token scale needs the other replica's columns."""
        served = exported_model(tmp_path, "mixtral", [SCHEMES["w8a8"]], dtype=torch.float32)
        reference, runs = reference_of(served), self.run(replicas, tmp_path, "quantized", whole, tp)
        compared, sharing = [], set()
        for name in (name for name in reference.layers if ".experts." in name):
            for step in runs[0].steps:
                by_replica = enumerate(run.calls(name).get(step, {}) for run in runs)
                if calls := {tp * at + rank: own[rank] for at, own in by_replica for rank in own}:
                    evaluate = reference.evaluator(name, CPU)
                    compared += compare_calls(reference.layers[name], calls, evaluate, CPU)
                    sharing.add(len(calls))
        assert sharing == {1 if whole else 2 * tp}
        assert "codes" in {stage for stage, *_ in compared}
        assert [each for each in compared if not each[-1].ok] == []

    def test_another_all2all_is_refused(self, replicas, tmp_path):
        exported_model(tmp_path, "mixtral", [SCHEMES["w8a8"]], dtype=torch.float32)
        with pytest.raises(RefusedError, match="'deepep_low_latency' works only with vLLM's own"):
            self.run(replicas, tmp_path, "logits", True, all2all_backend="deepep_low_latency")


class TestServer:
    def complete(self, port, rank):
        body = {"prompt": PROMPT["prompt_token_ids"], "max_tokens": 4, "temperature": 0}
        body |= {"logprobs": 0, "return_tokens_as_token_ids": True, "ignore_eos": True}
        headers = {"Content-Type": "application/json", "X-data-parallel-rank": str(rank)}
        url = f"http://127.0.0.1:{port}/v1/completions"
        request = HttpRequest(url, json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({})).open(request, timeout=300) as response:
            return json.load(response)["choices"][0]["logprobs"]["token_logprobs"]

    @pytest.mark.parametrize(
        ("name", "flags"), [("mistral", []), ("mixtral", ["--enable-expert-parallel"])]
    )
    def test_each_replica_answers_as_an_engine_that_passes_lockstep(
        self, engines, source, tmp_path, name, flags
    ):
        """One replica is idle, so with experts it runs the other's tokens beside a dummy batch."""
        served = exported_model(tmp_path, name, [SCHEMES["w8a8"]], dtype=torch.float32)
        request = Request(PROMPT["prompt_token_ids"], sampling=Sampling(logprobs=1))
        # This kernel sums integers, so a token's result does not depend on the rest of its batch.
        kernels = {"BREVITAS_VLLM_KERNELS": "cpu_w8a8"}
        run = engines.run(Job(str(tmp_path), "float32", 1, just(request), {}, kernels)).runs[""]
        assert all(each.ok for each in lockstep(reference_of(served), run, CPU))
        (proven,) = run.requests.values()
        expected = [top[token] for token, top in zip(proven.answer, proven.logprobs, strict=True)]
        port = free_port()
        command = f"vllm serve {tmp_path} --tokenizer {source} --host 127.0.0.1 --port {port}"
        command += " --data-parallel-size 2 --api-server-count 1 --dtype float32 --enforce-eager"
        command += f" --kv-cache-memory-bytes {1 << 26}"
        environment = kernels | {"BREVITAS_VLLM_PLATFORM": "reference"}
        with serving([*command.split(), *flags], port, **environment):
            assert [self.complete(port, rank) for rank in range(2)] == [expected] * 2


class TestRay:
    @pytest.fixture
    def address(self, monkeypatch):
        # Ray would otherwise find its own address by connecting to a public one.
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("BREVITAS_VLLM_PLATFORM", "reference")
        from ray._private.node import Node
        from ray.cluster_utils import Cluster

        # Even without the dashboard and usage statistics, this process asks for cloud metadata.
        monkeypatch.setattr(Node, "start_api_server", lambda *args, **kwargs: None)
        cluster, sizes = Cluster(), {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 1 << 27}
        for address in "127.0.0.1", "127.0.0.2":
            # vLLM needs an address of its own for each node.
            with monkeypatch.context() as node:
                node.setenv("VLLM_HOST_IP", address)
                cluster.add_node(node_ip_address=address, include_dashboard=False, **sizes)
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        yield
        cluster.shutdown()

    def test_verify_passes_on_two_nodes(self, address, tmp_path):
        """Each node has one simulated GPU, so the ranks cannot share one."""
        folder = exported_model(tmp_path / "model", "mistral", [SCHEMES["w8a8"]], 0).folder
        report = verify(folder, tp=2, engine_args={"distributed_executor_backend": "ray"})
        assert report, str(report)
        assert {rank for finding in report.findings for rank in finding.ranks} == {0, 1}

    def test_two_ranks_load_reload_and_pass_lockstep(self, address, tmp_path):
        rows = [SCHEMES["w8a8"], SCHEMES["w8a8-static-asym"]]
        old, new = (exported_model(tmp_path / str(seed), "mistral", rows, seed) for seed in (0, 1))
        setup = {"tp": 2, "engine_args": {"distributed_executor_backend": "ray"}}
        with Engines(timeout=600) as engines:
            assert failures_after(engines, old, reload(new.folder), expected=new, **setup) == []
            assert "RayWorkerProc" in engines.log
