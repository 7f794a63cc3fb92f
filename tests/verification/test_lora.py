"""`verify --lora`: what it refuses, and what it fails. The suite has the cases that must pass."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.lockstep.recordings.recording import ScheduledTokens, Step
from brevitas_vllm.lockstep.recordings.requests import AdapterRequest, Request
from brevitas_vllm.lockstep.recordings.sequences import ScheduleError, find_sequences
from brevitas_vllm.lockstep.references.float_model import float_reference
from brevitas_vllm.utils.patching import replaced_attributes
from brevitas_vllm.verification.run import default_reference, run_lockstep
from brevitas_vllm.verification.setup import Setup, lora_arguments
from brevitas_vllm_fixtures.adapters import save_adapter, save_adapters
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.comparing import with_adapter_folders
from tests.support.scripts import call, refused, run_steps, with_attention

ON_QUERIES = {"target_modules": ["q_proj"], "r": 4}
PREFIX = "base_model.model.model.layers"
B_OF_QUERIES = f"{PREFIX}.0.self_attn.q_proj.lora_B.weight"


@pytest.fixture(scope="module")
def reference(exported):
    return default_reference(open_checkpoint(exported))


@pytest.fixture
def adapter(reference, tmp_path):
    return save_adapter(reference.model, tmp_path / "adapter", ON_QUERIES)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    export(quantized_model("mixtral", torch.float32, [SCHEMES["w8a8"]]), folder)
    return folder, default_reference(open_checkpoint(folder))


def set_in_config(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | settings))


def set_tensor(name, tensor, folder):
    tensors = load_file(file := folder / "adapter_model.safetensors") | {name: tensor}
    save_file({key: each for key, each in tensors.items() if each is not None}, file)


DAMAGE = {
    "no config": (lambda at: (at / "adapter_config.json").unlink(), "no file .*adapter_config"),
    "no JSON": (lambda at: (at / "adapter_config.json").write_text("{"), "not valid JSON"),
    "no weights": (lambda at: (at / "adapter_model.safetensors").unlink(), "no file .*_model"),
    "cut weights": (
        lambda at: (at / "adapter_model.safetensors").write_bytes(b"\1" * 20),
        "peft cannot load it",
    ),
    "DoRA": (partial(set_in_config, use_dora=True), "it has use_dora=True"),
    "saved modules": (partial(set_in_config, modules_to_save=["norm"]), "it has modules_to_save"),
    "biases": (partial(set_in_config, bias="all"), "it has bias='all'"),
    "PiSSA": (partial(set_in_config, init_lora_weights="pissa"), "it has init_lora_weights"),
    "no LoRA": (partial(set_in_config, peft_type="IA3"), "it has peft_type='IA3'"),
    "other rank": (partial(set_in_config, r=5), "size mismatch"),
    "other targets": (partial(set_in_config, target_modules=["c_attn"]), "peft cannot load it"),
    "missing tensor": (partial(set_tensor, B_OF_QUERIES, None), r"it lacks .*q_proj\.lora_B"),
    "further block": (
        partial(set_tensor, B_OF_QUERIES.replace(".0.", ".9."), torch.ones(192, 4)),
        r"peft has no place for .*layers\.9",
    ),
    "NaN": (partial(set_tensor, B_OF_QUERIES, torch.full((192, 4), torch.nan)), "not finite"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_adapter_is_refused_with_its_folder_and_the_cause(reference, adapter, name):
    damage, cause = DAMAGE[name]
    with_adapter_folders(reference, adapter)
    damage(adapter)
    with pytest.raises(RefusedError, match=cause) as refused:
        with_adapter_folders(reference, adapter)
    assert str(adapter) in str(refused.value)


def test_without_peft_the_command_says_what_to_install(exported, adapter, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main(["verify", str(exported), "--lora", str(adapter)]) == 2
    assert "Install brevitas-vllm[lora]" in capsys.readouterr().err


def test_a_saved_head_must_be_the_checkpoints(reference, tmp_path):
    save_adapter(reference.model, tmp_path, {"target_modules": ["lm_head"]})
    name, weight = "base_model.model.lm_head.base_layer.weight", reference.model.lm_head.weight
    set_tensor(name, weight.detach().float(), tmp_path)
    with_adapter_folders(reference, tmp_path)
    set_tensor(name, weight.detach() * 1.1, tmp_path)
    with pytest.raises(RefusedError, match=r"other values for lm_head\.weight"):
        with_adapter_folders(reference, tmp_path)


@pytest.mark.parametrize("target", ["gate.weight", "experts.down_proj"])
def test_an_adapter_on_a_router_or_on_float_experts_is_refused(target, tmp_path):
    model = tiny_model("mixtral", torch.float32, 1)
    save_adapter(model, tmp_path, {"target_modules": [], "target_parameters": [target]})
    with pytest.raises(RefusedError, match=f"cannot compare an adapter on .*{target[:4]}"):
        with_adapter_folders(float_reference(model), tmp_path)


def test_the_engine_gets_what_the_adapters_need_unless_the_user_turns_lora_on(reference, tmp_path):
    settings = {"target_modules": ["q_proj", "lm_head"], "rank_pattern": {"q_proj": 20}}
    adapted = with_adapter_folders(
        reference, *[save_adapter(reference.model, tmp_path, settings)] * 3
    )
    needed = {"enable_lora": True, "max_lora_rank": 32, "enable_lora_embedding_modules": True}
    assert lora_arguments(Setup(Path()), adapted) == needed | {"max_loras": 3}
    assert lora_arguments(Setup(Path(), config_names=["max_loras"]), adapted) == needed
    assert lora_arguments(Setup(Path(), engine_args={"enable_lora": True}), adapted) == {}


def test_a_hit_on_blocks_of_another_adapter_fails():
    steps = [Step([ScheduledTokens("first", 0, 3)]), Step([ScheduledTokens("second", 2, 1)])]
    first, second = (Request([7, 8, 9], adapter=AdapterRequest(n, "")) for n in (1, 2))
    assert find_sequences(steps, {"first": first, "second": first})[1].rows == [0, 1, 3]
    with pytest.raises(ScheduleError) as error:
        find_sequences(steps, {"first": first, "second": second})
    assert error.value.problem == "cached tokens that were never computed with this adapter"


def test_beside_adapters_on_experts_only_one_that_changes_nothing_fails(engines, mixtral, tmp_path):
    folder, reference = mixtral
    untrained = save_adapter(reference.model, tmp_path / "untrained", ON_QUERIES, gain=0)
    faint = save_adapter(reference.model, tmp_path / "faint", ON_QUERIES, gain=1e-9)
    adapted = with_adapter_folders(
        reference, *save_adapters(reference.model, tmp_path), untrained, faint
    )
    findings = run_lockstep(engines, adapted, Setup(folder)).findings
    failed = [each.site for each in findings if not each.ok]
    assert failed == [f"the adapter {untrained}", f"the adapter {faint}"]
    assert any(each.stage == "adapter" and ".experts." in each.site for each in findings)


NOT_SERVED = {
    "head off": ({"enable_lora": True, "max_loras": 2}, "vLLM would ignore .* such as lm_head"),
    "not a target": ({"lora_target_modules": ["o_proj"]}, "vLLM would ignore"),
    "rank": ({"max_lora_rank": 8}, "vLLM rejects it .*greater than max_lora_rank"),
    "off": ({"enable_lora": False}, "turn LoRA off"),
    "sharded experts": ({"fully_sharded_loras": True}, "with --fully-sharded-loras"),
}


@pytest.mark.full
@pytest.mark.parametrize("name", NOT_SERVED)
def test_what_the_engine_would_not_serve_is_refused(engines, mixtral, tmp_path, name):
    (folder, reference), (arguments, cause) = mixtral, NOT_SERVED[name]
    arguments = {"enable_mixed_moe_lora_format": True, **arguments}
    adapted = with_adapter_folders(reference, *save_adapters(reference.model, tmp_path))
    with pytest.raises(RefusedError, match=cause):
        run_lockstep(engines, adapted, Setup(folder, 2, engine_args=arguments))


@pytest.mark.full
def test_an_adapter_that_mla_would_leave_out_is_refused(engines, tmp_path):
    export(
        quantized_model("deepseek_v2", torch.float32, [SCHEMES["w8a16"]] * 2), tmp_path / "model"
    )
    reference = default_reference(open_checkpoint(tmp_path / "model"))
    folder = save_adapter(reference.model, tmp_path / "adapter", {"target_modules": ["kv_b_proj"]})
    with pytest.raises(RefusedError, match="kv_b_proj: vLLM's MLA would leave"):
        run_lockstep(engines, with_adapter_folders(reference, folder), Setup(tmp_path / "model"))


@pytest.mark.full
def test_the_command_passes_two_adapters_and_names_their_options(
    exported, reference, tmp_path, capsys
):
    options = [f"--lora={folder}" for folder in save_adapters(reference.model, tmp_path)]
    arguments = ["verify", str(exported), "--workload=short,prefix", f"--report={tmp_path}/report"]
    assert main([*arguments, *options]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "served with --enable-lora --max-loras 2 --max-lora-rank 16" in printed
    assert "PASSED" in printed
    saved = json.loads((tmp_path / "report/report.json").read_bytes())
    assert set(options) < set(saved["arguments"])


@pytest.mark.full
def test_vllm_is_corrected_also_if_only_attention_is_quantized(engines, tmp_path):
    export(with_attention("llama", "kv-int8"), tmp_path / "model")
    reference = default_reference(open_checkpoint(tmp_path / "model"))
    adapted = with_adapter_folders(reference, *save_adapters(reference.model, tmp_path))
    outcome = run_lockstep(engines, adapted, Setup(tmp_path / "model"))
    assert outcome.findings
    assert [each for each in outcome.findings if not each.ok] == []


def _load_as_if_on_a_gpu(worker):
    from vllm.platforms import current_platform

    from brevitas_vllm.plugin.loading.engine_features import refuse_unserved_options

    config = worker.vllm_config
    with replaced_attributes(current_platform, is_cuda_alike=lambda: True):
        refuse_unserved_options(config, config.quant_config.checkpoint)


@pytest.mark.full
def test_float32_is_refused_on_a_simulated_gpu(engines, exported):
    step = refused(call("collective_rpc", _load_as_if_on_a_gpu), "take only float16 and bfloat16")
    run_steps(engines, exported, step, enable_lora=True, dtype="float32")
