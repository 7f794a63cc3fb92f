"""Tests of the suite itself: a fault in a live engine must fail, at the layer that has it."""

import warnings

import pytest
import torch

from brevitas_vllm import RefusedError, export
from brevitas_vllm.errors import EngineError
from brevitas_vllm.verification import run
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.comparing import compared, failures
from tests.support.scripts import exported_model

BLOCK = "model.layers."


def test_a_sound_engine_passes_at_each_kind_of_site(engines, mixtral):
    findings = compared(engines, *mixtral)
    assert [finding for finding in findings if not finding.ok] == []
    assert {f.op or f.kind for f in findings} == {
        *("embedding", "norm", "linear", "rotary embedding", "attention", "all-reduce"),
        *("residual sum", "router", "activation", "experts", "logits", "sampler"),
    }


@pytest.mark.parametrize(
    ("fault", "layers", "stage"),
    [
        ("ScalesOfKForV", ["0.self_attn.v_proj"], "output"),
        ("OutputScalePerShard", ["3.mlp.up_proj"], "result"),
        ("LayerBypassed", ["0.mlp.down_proj"], "call"),
    ],
)
def test_a_fault_in_a_layer_fails_there_and_nowhere_else(
    engines, model, exported, fault, layers, stage
):
    found = failures(engines, model, exported, fault)
    assert {finding.site for finding in found} == {BLOCK + layer for layer in layers}
    assert found[0].stage == stage


def test_a_fault_in_a_norm_fails_there_and_on_its_rank(engines, model, exported):
    found = failures(engines, model, exported, "WrongNormOnOneRank")
    assert (found[0].place, found[0].stage) == (BLOCK + "0.post_attention_layernorm", "output")
    assert {finding.ranks for finding in found} == {(1,)}


def test_a_fault_in_the_wiring_fails_at_the_next_sum(engines, model, exported):
    places = {finding.place for finding in failures(engines, model, exported, "ResidualScaled")}
    assert places == {f"the residual sum before {BLOCK}1.input_layernorm"}


def test_a_fault_in_the_kv_cache_fails_at_the_attention(engines, model, exported):
    found = failures(engines, model, exported, "KvCacheLosesAToken")
    assert (found[0].site, found[0].kind) == (BLOCK + "0.self_attn.attn", "attention")
    assert found[0].step > 0
    assert {finding.site for finding in found} == {found[0].site}


def test_rows_with_the_wrong_names_are_noticed(engines, model, exported):
    (found,) = failures(engines, model, exported, "RowsInAnotherOrder")
    assert (found.stage, found.measure) == ("call", "other tokens than were scheduled")


def test_a_crash_is_no_refusal_whatever_it_says(engines, model, exported):
    cause = r"RuntimeError: Value error, the device is gone \(in brevitas_start_recording, faults"
    with pytest.raises(EngineError, match=cause):
        failures(engines, model, exported, "CrashesLikeARefusal")


@pytest.mark.full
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
        ("ExpertsSumScaled", ["the experts of block 0"], "output"),
        ("ExpertSkipped", [f"{EXPERTS}3.{p}_proj" for p in ("gate", "up", "down")], "call"),
    ],
)
def test_a_fault_among_experts_fails_there_and_nowhere_else(engines, mixtral, fault, layers, stage):
    found = failures(engines, *mixtral, fault)
    assert {finding.site for finding in found} == set(layers)
    assert found[0].stage == stage


@pytest.mark.full
def test_an_expert_that_no_kept_row_chose_is_no_fault(engines, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "is_large", lambda _: True)
    shape = {"num_local_experts": 32, "num_experts_per_tok": 1}
    served = exported_model(tmp_path, "mixtral", [SCHEMES["w8a16"]], dtype=torch.float32, **shape)
    findings = compared(engines, served.model, tmp_path)
    assert [finding for finding in findings if not finding.ok] == []
    outputs, inputs = (
        {f.site for f in findings if f.stage == stage and f.site.startswith(EXPERTS)}
        for stage in ("output", "input")
    )
    assert set() < inputs < outputs


def test_a_model_that_misreads_its_qkv_order_fails_after_the_attention(engines, bloom):
    found = failures(engines, *bloom, "NothingReordered")
    assert {(f.site, f.stage) for f in found} == {("transformer.h.0.self_attention.dense", "input")}


@pytest.mark.full(but=["OnlyWeightReordered"])
@pytest.mark.parametrize("fault", ["OnlyWeightReordered", "ScalesNotReordered"])
def test_packed_tensors_follow_the_weight_where_a_loader_leaves_them_alone(engines, bloom, fault):
    assert failures(engines, *bloom, fault) == []


def test_a_loader_that_computes_with_a_weight_is_refused(engines, bloom):
    with pytest.raises(RefusedError, match="query_key_value: vLLM's model rearranges"):
        failures(engines, *bloom, "WeightRescaled")


def test_a_model_that_reads_a_packed_weight_is_refused_by_name(engines, model, exported):
    with pytest.raises(RefusedError, match=r"0\.mlp\.down_proj: vLLM's model reads this layer's"):
        failures(engines, model, exported, "ReadsAWeight")
