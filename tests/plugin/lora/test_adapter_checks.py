"""An engine refuses an adapter that it would serve only in part, also without `verify`."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from brevitas_vllm_fixtures.adapters import save_adapter
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.scripts import PROMPT, exported_model, run_steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def renamed(adapter, folder, old, new):
    """With `new` as None, the tensors are dropped."""
    tensors = load_file(file := shutil.copytree(adapter, folder) / "adapter_model.safetensors")
    kept = {name: x for name, x in tensors.items() if new is not None or old not in name}
    save_file({name.replace(old, new or ""): x for name, x in kept.items()}, file)
    return folder


def _request(number, folder, **options):
    from vllm.lora.request import LoRARequest

    return LoRARequest(str(number), number, str(folder), **options)


def _why_refused(request, worker):
    try:
        worker.model_runner.add_lora(request)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "It was not refused."


def _logprob(llm, request):
    from vllm import SamplingParams

    options = SamplingParams(temperature=0, max_tokens=1, logprobs=0, detokenize=False)
    (result,) = llm.generate(PROMPT, options, lora_request=request, use_tqdm=False)
    return result.outputs[0].cumulative_logprob


def _only_the_sound_one_is_served(sound, causes, options, llm):
    """The sound adapter arrives with a request, so pipeline stages load it at different times."""
    adapted = _logprob(llm, request := _request(1, sound, **options))
    assert abs(adapted - _logprob(llm, None)) > 1e-3
    for number, (folder, cause) in enumerate(causes.items(), 2):
        for found in llm.collective_rpc(partial(_why_refused, _request(number, folder, **options))):
            assert found.startswith(f"RefusedError: {folder}: "), found
            assert cause in found, found
    # The engine has room for one adapter, and has not evicted it for any that it refused.
    assert llm.llm_engine.list_loras() == {1}
    assert _logprob(llm, request) == pytest.approx(adapted, abs=1e-5)


@pytest.mark.full(but=["2"])
@pytest.mark.parametrize("stages", [1, 2])
def test_an_adapter_with_a_module_that_matches_no_layer_is_refused(engines, tmp_path, stages):
    llama = exported_model(tmp_path / "out", "llama", [SCHEMES["w8a16"]] * 2, dtype=torch.float32)
    sound = save_adapter(llama.model, tmp_path / "sound", {"target_modules": ["q_proj", "o_proj"]})
    prefixed = renamed(sound, tmp_path / "prefixed", ".layers.", ".language_model.layers.")
    deeper = renamed(sound, tmp_path / "deeper", ".1.self_attn.o_", ".2.self_attn.o_")
    head = save_adapter(llama.model, tmp_path / "head", {"target_modules": ["q_proj", "lm_head"]})
    causes = {
        prefixed: "would ignore 4 of its 4 modules, such as language_model.layers.0.",
        deeper: "would ignore 1 of its 4 modules, such as model.layers.2.self_attn.o_proj",
        head: "would ignore 1 of its 3 modules, such as lm_head",
    }
    step = partial(_only_the_sound_one_is_served, sound, causes, {})
    options = {"enable_lora": True, "pipeline_parallel_size": stages, "dtype": "float32"}
    run_steps(engines, llama.folder, step, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    "layout", [{"pipeline_parallel_size": 2}, {"tp": 2, "enable_expert_parallel": True}], ids=str
)
def test_an_adapter_on_half_of_the_fused_experts_is_refused(engines, tmp_path, layout):
    rows = [SCHEMES["w8a16"]] * 2
    folder = exported_model(tmp_path / "out", "mixtral", rows, dtype=torch.float32).folder
    sound = save_adapter(tiny_model("mixtral", torch.float32), tmp_path / "sound", EXPERTS)
    half = renamed(sound, tmp_path / "half", ".1.mlp.experts.lora_", None)
    causes = {half: "would ignore 1 of its 3 modules, such as model.layers.1."}
    step = partial(_only_the_sound_one_is_served, sound, causes, {"is_3d_lora_weight": True})
    options = {"enable_lora": True, "enable_mixed_moe_lora_format": True, "dtype": "float32"}
    run_steps(engines, folder, step, **options, **layout)
