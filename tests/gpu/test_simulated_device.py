"""Our layers, `quantize` and `export` on a simulated `cuda:1`. These also need vLLM."""

import pytest
import torch

if torch.cuda.is_available():
    pytest.skip("the simulation needs Triton's interpreter", allow_module_level=True)

from torch import nn

from brevitas_vllm.checkpoint.pretrained import PretrainedModel
from brevitas_vllm.cli import main
from brevitas_vllm.exporting.live.layers import export_layer
from brevitas_vllm.exporting.live.quant_model import QuantModule
from brevitas_vllm.kernels.gpu import launch
from brevitas_vllm.models.offloading import compute_on
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.plugin.grouped_experts import group_experts
from brevitas_vllm.plugin.logical_layer import LogicalLayer, OutputSlice
from brevitas_vllm.quantize.corpus import Corpus
from brevitas_vllm.quantize.perplexity import Perplexity
from brevitas_vllm_conformance.layer_harness import LayerHarness, Shape, platform
from brevitas_vllm_fixtures.building import apply_row, calibrate
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES

from .simulated_device import GPU, SimulatedDevice, is_on_gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ROWS = SCHEMES | FEATURES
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
        with torch._C.DisableTorchFunction():
            launch(program, grid, arguments)

    platform()
    monkeypatch.setattr(launch, "launch", launch_on_the_cpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "simulated")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    return SimulatedDevice()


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


@pytest.mark.parametrize("row", ["w4a16", "w8a8", "w8a8-static-asym"])
def test_grouped_experts_run_without_waiting_for_the_host(device, row):
    module = apply_row(nn.Linear(32, 32, bias=False, dtype=torch.bfloat16), ROWS[row])
    calibrate(module, [module] * ROWS[row].is_static, torch.randn(1, 4, 32).bfloat16())
    layer, stored = export_layer("layer", QuantModule(module, 32), torch.bfloat16)
    with device:
        rows, extras = (
            {name: stored.tensors[name].to(GPU) for name in names}
            for names in (layer.row_widths(), layer.extra_shapes())
        )
        one = LogicalLayer(layer, OutputSlice("", slice(0, 32), torch.arange(32)), rows, extras)
        own = dict.fromkeys((1, 2), ([one, one], [one]))
        experts = group_experts(own, 4, [Shard(32)] * 2, None)
        inputs = torch.randn(3, 32).bfloat16(), torch.rand(3, 2), torch.tensor([[0, 1]] * 3)
        inputs = [tensor.to(GPU) for tensor in inputs]
        experts(*inputs)
        device.syncs.clear()
        assert is_on_gpu(output := experts(*inputs))
        assert device.syncs == []
        assert output.any()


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
