"""Tests of the suite itself: a fault in a live engine must fail, at the layer that has it."""

import warnings

import pytest
import torch

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.exporting.live.quant_model import QuantModel
from brevitas_vllm.exporting.live.reference import live_reference
from brevitas_vllm.verification.verify import run_lockstep
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.schemes import SCHEMES

BLOCK = "model.layers."


def failures(engines, model, folder, fault=None, environment=None):
    arguments = {"kv_cache_memory_bytes": 1 << 26}
    if fault:
        arguments["worker_extension_cls"] = (
            f"tests.{fault}" if "." in fault else f"tests.faults.{fault}"
        )
    reference = live_reference(QuantModel(model), Checkpoint(folder))
    outcome = run_lockstep(
        engines, folder, reference, tp=2, engine_args=arguments, environment=environment
    )
    assert outcome.findings
    return [finding for finding in outcome.findings if not finding.ok]


def test_a_sound_engine_passes(engines, model, exported):
    assert failures(engines, model, exported) == []


@pytest.mark.parametrize(
    ("fault", "layers", "stage"),
    [
        ("PerShardScale", ["0.mlp.down_proj"], "codes"),
        ("BiasOnBothRanks", ["0.self_attn.o_proj"], "output"),
        ("ScalesOfKForV", ["0.self_attn.v_proj"], "output"),
        ("QuantizedInFloat32", ["0.mlp.gate_proj", "0.mlp.up_proj"], "codes"),
        ("RotationScaledPerShard", ["3.mlp.down_proj"], "transform"),
        ("MultiplierOfQForK", ["3.self_attn.k_proj"], "transform"),
        ("OutputScalePerShard", ["3.mlp.up_proj"], "result"),
        ("LayerBypassed", ["0.mlp.down_proj"], "call"),
    ],
)
def test_a_fault_in_a_layer_fails_there_and_nowhere_else(
    engines, model, exported, fault, layers, stage
):
    found = failures(engines, model, exported, fault)
    assert {finding.layer for finding in found} == {BLOCK + layer for layer in layers}
    assert found[0].stage == stage


@pytest.mark.parametrize(("fault", "ranks"), [("NoAllReduce", {0, 1}), ("WrongNormOnOneRank", {1})])
def test_a_fault_between_layers_fails_at_the_next_input(engines, model, exported, fault, ranks):
    found = failures(engines, model, exported, fault)
    assert (found[0].layer, found[0].stage) == (BLOCK + "0.mlp.gate_proj", "input")
    assert {finding.ranks[0] for finding in found if finding.layer == found[0].layer} == ranks


def test_an_output_quantizer_is_refused_where_the_sum_is_deferred_late(engines, model, exported):
    with pytest.raises(RefusedError, match="down_proj: its output quantizer needs the finished"):
        failures(engines, model, exported, "SumDeferredLate")


def exported_type(architecture, folder):
    model = quantized_model(architecture, torch.float32, [SCHEMES["w8a8-static"]])
    with warnings.catch_warnings(action="ignore"):
        export(model, folder)
    return model, folder


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return exported_type("mixtral", tmp_path_factory.mktemp("mixtral"))


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    return exported_type("bloom", tmp_path_factory.mktemp("bloom"))


EXPERTS = BLOCK + "0.block_sparse_moe.experts."


@pytest.mark.parametrize(
    ("fault", "layers", "stage"),
    [
        ("ExpertsWeightScalesSwapped", [f"{EXPERTS}{e}.down_proj" for e in (1, 2)], "output"),
        ("ExpertsInputScalesSwapped", [f"{EXPERTS}{e}.down_proj" for e in (1, 2)], "codes"),
        ("RouterRowsSwapped", ["the router of block 0"], "routing"),
        ("RoutingNotNormalized", ["the router of block 0"], "routing"),
        ("ExpertSkipped", [f"{EXPERTS}3.{p}_proj" for p in ("gate", "up", "down")], "call"),
    ],
)
def test_a_fault_among_experts_fails_there_and_nowhere_else(engines, mixtral, fault, layers, stage):
    found = failures(engines, *mixtral, fault)
    assert {finding.layer for finding in found} == set(layers)
    assert found[0].stage == stage


def test_a_wrong_qkv_order_fails_at_the_attention(engines, bloom):
    found = failures(engines, *bloom, "QkvReadAsContiguous")
    assert {(f.layer, f.stage) for f in found} == {
        ("transformer.h.0.self_attention.dense", "input")
    }


@pytest.mark.parametrize("fault", ["OnlyWeightReordered", "ScalesNotReordered", "WeightRescaled"])
def test_a_loader_that_treats_packed_tensors_unlike_a_weight_is_refused(engines, bloom, fault):
    with pytest.raises(RefusedError, match="query_key_value: vLLM's model rearranges"):
        failures(engines, *bloom, fault)
