"""Our layers, `quantize` and `export` on a simulated `cuda:1`. These also need vLLM."""

from dataclasses import replace

import pytest
import torch

if torch.cuda.is_available():
    pytest.skip("the simulation needs Triton's interpreter", allow_module_level=True)

from types import SimpleNamespace

from torch.utils._python_dispatch import _disable_current_modes

from brevitas_vllm.checkpoint.pretrained import PretrainedModel
from brevitas_vllm.cli import main
from brevitas_vllm.kernels.gpu import launch
from brevitas_vllm.kernels.gpu.decode import TritonDecode
from brevitas_vllm.kernels.probe import matmul_fault
from brevitas_vllm.models.offloading import compute_on
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.quantization.perplexity import Perplexity
from brevitas_vllm.utils.corpus import Corpus
from brevitas_vllm_conformance.layer_harness import LayerHarness, Shape, platform
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES
from tests.support.kernels.layers import CASES, Layer
from tests.support.simulated.device import GPU, SimulatedDevice, is_on_gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ROWS = SCHEMES | FEATURES
PROPERTIES = SimpleNamespace(
    name="simulated",
    major=9,
    minor=0,
    multi_processor_count=2,
    shared_memory_per_block_optin=227 << 10,
)
# The other features differ from one of these only in a constant or in their stored values.
DISTINCT = [
    *("w4a16", "w8a8", "fp8", "mxfp4", "w8a8-static-asym", "w4a4-token-asym", "w3a6-odd-groups"),
    *("signed-scales", "dynamic-tensor", "float32-scale", "groups-dim0", "inputs-only"),
    *("output-token", "expansion", "rotation-smooth", "rotation-svdquant", "bias-correction"),
]


@pytest.fixture
def device(monkeypatch):
    def launch_on_the_cpu(program, grid, arguments, launch=launch.launch):
        tensors = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor)}
        assert [name for name, tensor in tensors.items() if not is_on_gpu(tensor)] == []
        simulated.launches.append(program)
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            launch(program, grid, arguments)

    simulated = SimulatedDevice()
    platform()
    monkeypatch.setattr(launch, "launch", launch_on_the_cpu)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: PROPERTIES)
    return simulated


@pytest.mark.parametrize(
    ("compute", "syncs"),
    [
        (lambda x: x * torch.tensor(2.0) + x.new_ones(3), []),
        (lambda x: x.sum().item(), ["item"]),
        (lambda x: x[x > 0], ["__getitem__"]),
        (lambda x: x[torch.arange(2)], ["__getitem__"]),
        (lambda x: x.new_tensor([1.0]), ["new_tensor"]),
        (lambda x: x.cpu(), ["cpu"]),
    ],
)
def test_the_simulation_counts_what_a_graph_cannot_capture(device, compute, syncs):
    with device:
        compute(torch.ones(3, device=GPU))
    assert device.syncs == syncs


@pytest.mark.parametrize("compute", [lambda x: x + torch.ones(3), lambda x: torch.ones(3)[x > 0]])
def test_the_simulation_refuses_mixed_devices(device, compute):
    with device, pytest.raises(RuntimeError, match="same device"):
        compute(torch.ones(3, device=GPU))


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        *((row, Shape("row", 2, 96, (32,), bias=True)) for row in DISTINCT),
        ("output-token", Shape("qkv", 2, 32, (2, 1, 1), 8, bias=True)),
        ("w8a8-static", Shape("head", 1, 32, (40,))),
    ],
    ids=lambda value: getattr(value, "kind", value),
)
@pytest.mark.full(but=["w4a16-row", "fp8-row", "rotation-*", "*-qkv", "*-head"])
def test_a_layer_loads_and_runs_without_waiting_for_the_host(device, row, shape):
    with LayerHarness(shape, [ROWS[row]] * 3, torch.bfloat16) as harness, device:
        with GPU:
            harness.start()
        harness.send_all()
        harness.finish()
        assert all(map(is_on_gpu, harness.engine[-1].brevitas.buffers()))
        harness.x = harness.x.to(GPU)
        # vLLM runs a model once before it captures a graph.
        harness.forward()
        device.syncs.clear()
        assert all(map(is_on_gpu, harness.forward()))
        assert device.syncs == []
        harness.check()


@pytest.mark.parametrize(
    ("row", "ranks", "launches"),
    [
        ("w4a16", 2, "decode_matmul"),
        ("w8a8", 1, "quantize scaled_matmul"),
        ("w8a8", 2, "summarize quantize scaled_matmul"),
        ("fp8", 2, "summarize quantize scaled_matmul"),
        ("mxfp4", 2, "quantize decode_matmul"),
        ("w8a8-static-asym", 2, "quantize scaled_matmul"),
        ("w4a4-token-asym", 2, "summarize quantize decode_matmul"),
        ("dynamic-tensor", 2, "summarize quantize scaled_matmul"),
        ("expansion", 1, "hadamard quantize decode_matmul"),
    ],
)
def test_the_launches_of_a_layer(device, row, ranks, launches):
    shape = Shape("row", ranks, 128, (32,), bias=True)
    with LayerHarness(shape, [replace(ROWS[row], cast=True)], torch.bfloat16) as harness, device:
        with GPU:
            harness.start()
        harness.send_all()
        harness.finish()
        x, layer = harness.x.to(GPU).flatten(0, -2)[:, : 128 // ranks].clone(), harness.engine[0]
        gathered = []

        def gather(own):
            gathered.append(own)
            with _disable_current_modes():
                return own.repeat(1, ranks)

        for op in layer.brevitas.groups[0].ops:
            op.kernel._gather = gather
        layer.brevitas(x, layer.bias)
        gathered.clear()
        with device.counting():
            layer.brevitas(x, layer.bias)
    assert device.launches == launches.split()
    assert len(gathered) == ("summarize" in launches)


@pytest.mark.parametrize("on_disk", [True, False])
def test_perplexity_runs_on_the_device(device, tmp_path, on_disk):
    """A preset's model is on disk, and a recipe's in memory."""
    tiny_model("mistral", torch.float32, 1).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("5 6 7 8")

    def tokenizer(text, **_):
        return {"input_ids": list(map(int, text.split()))}

    tokenizer.bos_token_id = None
    model, seen = PretrainedModel(str(tmp_path)).model(offload_to=tmp_path if on_disk else None), []
    model.lm_head.register_forward_hook(lambda _, args, __: seen.append(is_on_gpu(args[0])))
    with device:
        if on_disk:
            compute_on(model, GPU)
        Perplexity(Corpus(str(tmp_path / "text")), tokenizer, GPU).measure(model)
    assert seen == [True]
    assert not any(map(is_on_gpu, model.parameters()))


def test_quantize_uses_the_device_and_writes_the_same_files(device, tmp_path):
    tiny_model("mixtral", torch.bfloat16, 1).save_pretrained(tmp_path / "float")
    command = "quantize", str(tmp_path / "float"), "--scheme=w8a8", "-o"
    assert main([*command, str(tmp_path / "cpu"), "--device=cpu"]) == 0
    with device:
        assert main([*command, str(tmp_path / "gpu"), "--device=cuda:1"]) == 0
    assert len(device.syncs) > 100
    for name in "model.safetensors", "brevitas/extras.safetensors":
        assert (tmp_path / "gpu" / name).read_bytes() == (tmp_path / "cpu" / name).read_bytes()


def test_the_probe_passes_where_the_gpu_is_the_default_device(device, monkeypatch):
    """That is so while vLLM builds a model. A probe that raised would leave only `portable`."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with device, GPU:
        weight = Layer((), replace(CASES["w4a16-ragged"], shard=Shard(160)), torch.bfloat16).packed
        assert matmul_fault(TritonDecode, weight, None, counts=[2]) is None
