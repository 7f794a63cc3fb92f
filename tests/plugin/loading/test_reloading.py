"""Reloading weights, and sleep. The reference platform simulates what a sleep discards."""

import shutil
from dataclasses import replace
from functools import partial

import pytest

from brevitas_vllm import RefusedError
from brevitas_vllm.checkpoint.headers import INVENTORY
from brevitas_vllm.checkpoint.schema import EXTRAS
from brevitas_vllm_fixtures.schemes import EMBEDDINGS, FEATURES, SCHEMES
from tests.support.damage import config_of, tensors_of
from tests.support.scripts import (
    answer,
    call,
    exported_model,
    failures_after,
    in_place,
    refused,
    reload,
    run_steps,
    two_models,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DOWN, KEYS = "model.layers.1.mlp.down_proj", "model.layers.0.self_attn.k_proj"
ROWS = [
    SCHEMES["w8a8-static-asym"],
    replace(FEATURES["smoothquant"], output=SCHEMES["w8a8"].settings),
]
OTHERS = {
    "lm_head": SCHEMES["w8a16"],
    "model.embed_tokens": EMBEDDINGS["embedding-int8"],
    "model.layers.1.self_attn.k_proj": FEATURES["float"],
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two models with one config. They have extras, and a float layer inside a fused one."""
    return two_models(tmp_path_factory.mktemp("pair"), "llama", ROWS, more=OTHERS)


def changed(source, folder, change, file="model.safetensors"):
    shutil.copytree(source.folder, folder)
    with tensors_of(folder / file) as tensors:
        change(tensors)
    return folder


def test_an_engine_serves_the_checkpoint_that_it_reloads_after_sleep(engines, pair, tmp_path):
    old, new = pair
    # This shows only once other tensors have been replaced.
    damaged = changed(new, tmp_path / "nan", lambda t: t[f"{DOWN}.weight_scale"][-1].div_(0))
    steps = (
        answer,
        refused(reload(damaged), "down_proj: weight_scale has values that are not finite"),
        call("sleep", 2),
        call("wake_up", ["weights"]),
        in_place(reload(new.folder)),
        call("wake_up", ["kv_cache"]),
        call("sleep", 1),
        call("wake_up"),
    )
    assert failures_after(engines, old, *steps, expected=new, tp=2) == []


def test_what_is_refused_at_once_changes_nothing(engines, pair, tmp_path):
    old, new = pair
    other = shutil.copytree(new.folder, tmp_path / "other")
    with config_of(other) as config:
        config["quantization_config"]["schemes"]["s0"]["weight"]["element"]["narrow"] = True
    short = changed(new, tmp_path / "short", lambda tensors: tensors.pop("model.norm.weight"))
    save = call("collective_rpc", "save_sharded_state", args=(str(tmp_path / "shards"),))
    steps = (
        refused(reload(other), "differs from the served one in quantization_config"),
        refused(reload(short), "model.norm.weight is missing"),
        refused(reload(weights_iterator=[]), "bare tensors come without their schemes"),
        refused(save, "save_sharded_state: it sees only vLLM's parameters"),
        refused(call("collective_rpc", "compute_weight_checksums"), "leave out every packed"),
    )
    assert failures_after(engines, old, *steps) == []
    assert not (tmp_path / "shards").exists()


def test_discarded_weights_are_never_served(engines, pair):
    with pytest.raises(RefusedError, match="no valid weights, because sleep level 2 has discarded"):
        run_steps(engines, pair[0].folder, call("sleep", 2), call("wake_up"), answer)


def test_values_that_need_other_kernels_are_refused_and_never_served(engines, pair, tmp_path):
    """The engine quantizes the input of Q, K and V once, which is wrong if their scales differ."""
    other = changed(pair[1], tmp_path / "other", lambda t: t[f"{KEYS}.input_scale"].mul_(2), EXTRAS)
    step = refused(reload(other), "q_proj: the new values need other kernels")
    with pytest.raises(RefusedError, match="no valid weights, because a reload failed"):
        run_steps(engines, pair[0].folder, step, answer)


@pytest.mark.full
def test_a_failure_on_one_rank_stops_all(engines, pair, tmp_path):
    """Only the first stage has the layer, and only the last one's error reaches the caller."""
    other = changed(pair[1], tmp_path / "other", lambda t: t[f"{KEYS}.input_scale"].mul_(2), EXTRAS)
    steps = refused(reload(other), "q_proj: the new values need other"), reload(pair[1].folder)
    arguments = {"pipeline_parallel_size": 2}
    assert failures_after(engines, pair[0], *steps, expected=pair[1], engine_args=arguments) == []


@pytest.mark.full
def test_a_reload_without_a_path_reads_the_last_good_folder(engines, pair, tmp_path):
    damaged = changed(pair[1], tmp_path / "nan", lambda t: t[f"{DOWN}.weight_scale"][-1].div_(0))
    steps = refused(reload(damaged), "not finite"), reload()
    assert failures_after(engines, pair[0], *steps) == []


def _bytes_that_vllm_reserves(worker):
    from vllm.v1.worker import extensible_kv_cache

    model, counted, unwrapped = worker.get_model(), [], worker.model_runner.reload_weights

    def reload_weights(*arguments):
        counted.append(extensible_kv_cache.max_layer_reload_bytes(model))
        unwrapped(*arguments)

    worker.model_runner.reload_weights = reload_weights
    worker.reload_weights()
    return counted[0]


def _check_reserved(least, llm):
    assert llm.collective_rpc(_bytes_that_vllm_reserves)[0] >= least


@pytest.mark.full
def test_vllm_counts_our_layers_as_it_makes_room_for_a_reload(engines, pair):
    """The head has a byte for each weight, and no float layer is as large."""
    run_steps(
        engines, pair[0].folder, partial(_check_reserved, pair[0].model.lm_head.weight.numel())
    )


def test_weight_transfer_is_refused(engines, pair):
    with pytest.raises(RefusedError, match="--weight-transfer-config: bare tensors"):
        run_steps(engines, pair[0].folder, weight_transfer_config={"backend": "ipc"})


@pytest.mark.full
def test_lockstep_sees_an_engine_that_has_not_reloaded(engines, pair):
    assert failures_after(engines, pair[0], expected=pair[1])


@pytest.mark.full
def test_a_reload_notices_a_missing_tensor_without_an_inventory(engines, pair, tmp_path):
    short = changed(pair[1], tmp_path / "short", lambda tensors: tensors.pop("model.norm.weight"))
    (short / INVENTORY).unlink()
    steps = refused(reload(short), r"model\.norm\.weight"), reload(pair[0].folder)
    assert failures_after(engines, pair[0], *steps) == []


def _drop_float_experts(tensors):
    for name in [name for name in tensors if ".1.block_sparse_moe.experts." in name]:
        del tensors[name]


@pytest.mark.full
def test_a_reload_notices_missing_float_experts(engines, tmp_path):
    old = exported_model(tmp_path / "old", "mixtral", [SCHEMES["w8a16"], FEATURES["float"]])
    short = changed(old, tmp_path / "short", _drop_float_experts)
    (short / INVENTORY).unlink()
    run_steps(engines, old.folder, refused(reload(short), "w13_weight"), reload(old.folder), answer)


def _write_over(source, folder, llm):
    shutil.rmtree(folder)
    shutil.copytree(source, folder)


@pytest.mark.full
def test_a_folder_that_was_written_again_is_compared_with_its_first_config(
    engines, pair, exported, tmp_path
):
    old = replace(pair[0], folder=shutil.copytree(pair[0].folder, tmp_path / "served"))
    steps = (
        partial(_write_over, exported, old.folder),
        refused(reload(), "config.json differs from the served one"),
        partial(_write_over, pair[1].folder, old.folder),
        reload(),
    )
    assert failures_after(engines, old, *steps, expected=pair[1]) == []


@pytest.mark.full
def test_an_engine_that_starts_with_dummy_weights_can_load_real_ones(engines, pair):
    real = call("collective_rpc", "update_config", args=({"load_config": {"load_format": "auto"}},))
    arguments = {"load_format": "dummy"}
    assert failures_after(engines, pair[0], real, in_place(reload()), engine_args=arguments) == []


W8A8, W4A16 = SCHEMES["w8a8"], SCHEMES["w4a16"]
COMPILED = {"mode": 2, "backend": "eager"}
CASES = {
    "experts": ("qwen2_moe", [W8A8, FEATURES["float"], W4A16], {"tp": 2}),
    "expert-parallel": (
        "mixtral",
        [SCHEMES["w8a8-static"]],
        {"tp": 2, "engine_args": {"enable_expert_parallel": True}},
    ),
    "mla": ("deepseek_v2", [SCHEMES["w8a16"]] * 2, {}),
    "reordered-rows": ("bloom", [W4A16], {"tp": 2}),
    "recurrent": ("granitemoehybrid", [SCHEMES["w8a16"]] * 2, {}),
    "transforms": ("mistral", [FEATURES["rotation-svdquant"], FEATURES["groups-dim0"]], {}),
    "pipeline": ("mistral", [W8A8] * 2, {"engine_args": {"pipeline_parallel_size": 2}}),
    "compiled": (
        "mistral",
        [W8A8],
        {"engine_args": {"enforce_eager": False, "compilation_config": COMPILED}},
    ),
    "direct-mode": ("mistral", [W8A8], {"environment": {"VLLM_RELOAD_MODE": "direct"}}),
    "simulated-graphs": (
        "mistral",
        [SCHEMES["w8a8-static"]],
        {
            "engine_args": {"worker_extension_cls": "tests.support.simulated.graphs.InGraphs"},
            "environment": {"BREVITAS_VLLM_KERNELS": "portable"},
        },
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_layer_is_reloaded(engines, tmp_path, case):
    name, rows, setup = CASES[case]
    old, new = two_models(tmp_path, name, rows)
    steps = answer, call("sleep", 2), call("wake_up"), in_place(reload(new.folder))
    assert failures_after(engines, old, *steps, expected=new, **setup) == []
