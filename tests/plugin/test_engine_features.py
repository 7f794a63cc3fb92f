"""What only a GPU's or a vendor's engine does, brought about on the reference platform."""

import re
from dataclasses import replace

import pytest
import torch

from brevitas_vllm import RefusedError, export, verify
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.engines.job import Job, Scale, just
from brevitas_vllm.engines.pool import Engines
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup, jobs
from brevitas_vllm_fixtures.building import apply_plan, quantized_model
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.models import tiny_model, tiny_processor
from brevitas_vllm_fixtures.schemes import EMBEDDINGS, FEATURES, SCHEMES
from tests.support.comparing import compared, failures
from tests.support.scripts import exported_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PORTABLE = {"BREVITAS_VLLM_KERNELS": "portable"}


def serve(engines, folder, extension=None, tp=1, **arguments):
    if extension:
        arguments["worker_extension_cls"] = f"tests.support.engine_features.{extension}"
    engines.run(Job(str(folder), "auto", tp, just(Request([5, 6, 7])), arguments))
    return engines.log


@pytest.fixture(scope="module")
def per_tensor(tmp_path_factory):
    """A block with dynamic per-tensor scales on its inputs, and one with them on its outputs."""
    row = FEATURES["dynamic-tensor"]
    rows = [row, replace(SCHEMES["w8a16"], output=row.settings)]
    model, folder = quantized_model("mistral", torch.bfloat16, rows), tmp_path_factory.mktemp("out")
    export(model, folder)
    return model, folder


def in_graphs(engines, folder, **environment):
    arguments = {"worker_extension_cls": "tests.support.simulated.graphs.InGraphs"}
    setup = Setup(folder, engine_args=arguments, environment=PORTABLE | environment)
    return run_lockstep(engines, default_reference(open_checkpoint(folder)), setup).report()


def test_a_per_tensor_scale_leaves_out_the_padding_of_a_simulated_graph(engines, per_tensor):
    report = in_graphs(engines, per_tensor[1])
    assert report, str(report)


def test_a_per_tensor_scale_is_refused_where_the_padding_is_not_marked(engines, per_tensor):
    with pytest.raises(RefusedError, match=r"gate_proj: its per-tensor scale would include"):
        in_graphs(engines, per_tensor[1], VLLM_MOE_SKIP_PADDING="0")


@pytest.mark.full
def test_blocks_share_their_compiled_graphs(engines, tmp_path):
    export(quantized_model("mistral", torch.float32, [SCHEMES["w8a16"]] * 4), tmp_path / "ours")
    tiny_model("mistral", torch.float32, 4).save_pretrained(tmp_path / "float")
    compiled = {"mode": 2, "backend": "tests.support.engine_features.count_distinct_calls"}
    for name in "ours", "float":
        setup = Setup(
            tmp_path / name,
            engine_args={"enforce_eager": False, "compilation_config": compiled}
            | {"worker_extension_cls": "tests.support.engine_features.Recorder"},
        )
        reference = default_reference(open_checkpoint(setup.folder))
        engines.run(jobs(setup, reference, [Request([5])], None, Scale(64))[0])
        # A block has four linear layers and two norms. The last norm is recorded too, and so is a
        # float model's embedding. All norms share one distinct call, as all float layers do.
        calls, distinct = re.search(r"(\d+) calls of ours, (\d+) distinct", engines.log).groups()
        assert (int(calls), int(distinct)) == ((25, 4) if name == "ours" else (26, 1))


@pytest.mark.parametrize("option", ["cpu_offload_gb", "offload_group_size"])
def test_offloading_is_refused(engines, exported, option):
    with pytest.raises(RefusedError, match=f"--{option.replace('_', '-')}: vLLM cannot offload"):
        serve(engines, exported, **{option: 1})


@pytest.mark.full
def test_shared_experts_with_a_collective_stay_on_the_main_stream(engines, tmp_path):
    rows = [SCHEMES["w8a8"], SCHEMES["w8a16"]]
    export(quantized_model("qwen2_moe", torch.bfloat16, rows), tmp_path)
    assert "second streams: [False, True]" in serve(engines, tmp_path, "HasASecondStream", tp=2)
    assert "second streams: [True, True]" in serve(engines, tmp_path, "HasASecondStream")


def test_layers_like_those_of_vllm_ascend(engines, tmp_path):
    # vLLM builds a mixtral's embedding without asking the plugin.
    model = quantized_model("mixtral", torch.bfloat16, [SCHEMES["w8a8"]])
    apply_plan(model, {"model.embed_tokens": EMBEDDINGS["embedding-int8"]})
    export(model, tmp_path)
    assert failures(engines, model, tmp_path, "engine_features.LikeAscend") == []
    assert "gathered over the layer's own group" in engines.log


def test_attention_is_recorded_under_a_wrapper_that_hides_its_signature(engines, tmp_path):
    mistral = exported_model(tmp_path, "mistral", [SCHEMES["w8a16"]])
    found = compared(engines, mistral.model, tmp_path, "engine_features.WithAttentionWrapped")
    assert {each.ok for each in found if each.kind == "attention"} == {True}


@pytest.mark.full
def test_a_device_without_the_dtype_is_refused_unless_another_is_chosen(
    engines, model, exported, monkeypatch
):
    like_a_t4 = replace(engines.platform, dtypes=(torch.float16, torch.float32))
    monkeypatch.setattr(Engines, "platform", like_a_t4)
    with pytest.raises(RefusedError, match=r"which this device lacks.* --dtype float16"):
        verify(exported)
    report = verify(exported, workloads=["short"], dtype="float16")
    assert report, str(report)
    assert "TP 1, float16" in str(report)
    assert "Brevitas evaluated this model in bfloat16" in str(report)
    with pytest.raises(RefusedError, match="bfloat16, which ReferencePlatform lacks here"):
        verify(exported, model)
    with pytest.raises(RefusedError, match="has no bfloat16 here, only float16, float32"):
        verify(exported, dtype="bf16")


def test_a_model_whose_image_needs_a_large_step_starts(engines, tmp_path, monkeypatch):
    """A real Gemma 3 takes 256 tokens for an image, and a GPU will not split them over steps."""
    outer = MODEL_TYPES["gemma3"].outer
    # As in a real one, the window is longer than an image. vLLM's mask differs otherwise.
    monkeypatch.setitem(MODEL_TYPES["gemma3"].config, "sliding_window", 200)
    monkeypatch.setitem(outer, "mm_tokens_per_image", 14 * 14)
    monkeypatch.setitem(outer["vision_config"], "image_size", 14 * 14)
    model = quantized_model("gemma3", torch.float32, [SCHEMES["w8a16"]])
    export(model, tmp_path, tiny_processor(model))
    setup = Setup(tmp_path, engine_args={"disable_chunked_mm_input": True})
    report = run_lockstep(engines, default_reference(open_checkpoint(tmp_path)), setup).report()
    assert report, report.failures
