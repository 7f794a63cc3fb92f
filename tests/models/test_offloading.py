"""A model that accelerate has offloaded or spread over devices gives the files of one in memory."""

import copy

import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from brevitas_vllm import RefusedError, export, prepare
from brevitas_vllm.checkpoint.pretrained import PretrainedModel
from brevitas_vllm.cli import main
from brevitas_vllm.exporting.live.live_layer import copy_layer
from brevitas_vllm.lockstep.references.float_model import float_reference
from brevitas_vllm.quantization import recipe, steps
from brevitas_vllm.quantization.options import QuantizeOptions
from brevitas_vllm.quantization.solving.solve import solve_preset
from brevitas_vllm.verification.run import run_lockstep
from brevitas_vllm.verification.setup import Setup
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import FEATURES, SCHEMES
from tests.support.comparing import failures


def files(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.mark.full(but=["qwen2-w4a16", "mixtral-fp8"])
@pytest.mark.parametrize(
    ("name", "preset"),
    [("qwen2", "w4a16"), ("gpt2", "mxfp4"), ("mixtral", "fp8"), ("falcon", "w8a8")],
)
def test_a_preset_keeps_the_model_on_disk_and_gives_the_same_files(tmp_path, name, preset):
    tiny_model(name, torch.bfloat16).save_pretrained(tmp_path / "float")
    options = QuantizeOptions(str(tmp_path / "float"), tmp_path / "out", preset, device="cpu")
    with steps.quantized(inputs := steps.QuantizeInputs(options)) as result:
        export(result.model, tmp_path / "on disk")
        parameters = result.model.named_parameters()
        assert all(x.is_meta for name, x in parameters if "_quant." not in name)
    in_memory, work = inputs.source.model(), tmp_path / "work"
    work.mkdir()
    solve_preset(in_memory, preset, None, device=inputs.device, work=work)
    export(in_memory, tmp_path / "in memory")
    assert files(tmp_path / "on disk") == files(tmp_path / "in memory")


@pytest.mark.parametrize(
    ("file", "left_out"),
    [("pytorch_model.bin", "lm_head.weight"), ("model.safetensors", "model.embed_tokens.weight")],
)
def test_a_tied_weight_may_be_stored_under_either_name(tmp_path, file, left_out):
    model, tokens = tiny_model("qwen2", torch.float32), torch.arange(9)[None]
    model.config.save_pretrained(tmp_path)
    tensors = {name: x for name, x in model.state_dict().items() if name != left_out}
    (torch.save if file.endswith("bin") else save_file)(tensors, tmp_path / file)
    on_disk = PretrainedModel(str(tmp_path)).model(offload_to=tmp_path / "scratch")
    assert torch.equal(on_disk(tokens).logits, model(tokens).logits)


def offloaded(model):
    """Brevitas leaves some tensors out of `state_dict`, which accelerate would take by default."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    return cpu_offload(model, "cpu", state_dict={k: v.detach() for k, v in tensors.items()})


def offloaded_by_block(model):
    for block in model.model.layers:
        add_hook_to_module(block, AlignDevicesHook("cpu", offload=True, place_submodules=True))
    return model


def dispatched(model):
    return dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)


@pytest.fixture(scope="module")
def featured(tmp_path_factory):
    rows = SCHEMES["w8a8-static"], FEATURES["rotation-svdquant"], FEATURES["bias-correction"]
    model, folder = quantized_model("qwen2", torch.bfloat16, rows), tmp_path_factory.mktemp("out")
    export(model, folder)
    return model, folder


@pytest.mark.parametrize("place", [offloaded, offloaded_by_block, dispatched])
def test_export_reads_through_accelerate(featured, tmp_path, place):
    model = place(copy_layer(featured[0]))
    on_meta = [parameter.is_meta for parameter in model.parameters()]
    export(model, tmp_path)
    assert files(tmp_path) == files(featured[1])
    assert [parameter.is_meta for parameter in model.parameters()] == on_meta
    assert any(on_meta) == (place is not dispatched)


def test_an_offloaded_model_is_a_reference_too(engines, featured, source):
    assert failures(engines, offloaded(copy_layer(featured[0])), featured[1]) == []
    model = AutoModelForCausalLM.from_pretrained(source, device_map={"": "disk"})
    assert run_lockstep(engines, float_reference(model), Setup(source)).report()


def test_prepare_keeps_the_outputs_of_an_offloaded_model():
    model, tokens = tiny_model("qwen2_moe", torch.float32), torch.arange(20)[None]
    prepared = prepare(offloaded(copy.deepcopy(model)))
    assert all(parameter.is_meta for parameter in prepared.parameters())
    assert torch.equal(prepared(tokens).logits, prepare(model)(tokens).logits)


def test_prepare_refuses_a_model_whose_blocks_are_loaded_whole():
    with pytest.raises(RefusedError, match="Call `prepare` before offloading"):
        prepare(offloaded_by_block(tiny_model("mixtral", torch.float32)))


def test_a_tensor_without_values_is_refused(featured, tmp_path):
    model = copy_layer(featured[0])
    model.model.norm.to("meta")
    with pytest.raises(RefusedError, match=r"model\.norm\.weight: it is on the meta device"):
        export(model, tmp_path)


@pytest.mark.parametrize("how", ["preset", "recipe"])
def test_lack_of_memory_is_named(source, tmp_path, capsys, monkeypatch, how):
    def run_out(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(steps, "solve_preset", run_out)
    monkeypatch.setattr(recipe.pipeline, "quantize_llm", run_out)
    (tmp_path / "recipe.yml").write_text("weight_bit_width: 4")
    option = "--scheme=fp8" if how == "preset" else f"--config={tmp_path}/recipe.yml"
    assert main(["quantize", str(source), option, "-o", str(tmp_path / "out")]) == 2
    assert "The device ran out of memory. Free the device" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_is_not_there_is_refused(source, tmp_path, capsys, device):
    options = "--scheme=fp8", f"--device={device}", "-o", str(tmp_path)
    assert main(["quantize", str(source), *options]) == 2
    assert f"--device {device}: torch cannot use it" in capsys.readouterr().err
