"""Routers that may choose no expert for a token, and so have more logits than there are experts."""

import warnings
from dataclasses import replace
from functools import cache

import pytest
import torch

from brevitas_vllm import export, prepare
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.lockstep.compare import lockstep
from brevitas_vllm.lockstep.recordings.requests import random_requests
from brevitas_vllm.lockstep.reference_run import run_reference
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm.lockstep.sites.router import router_site
from brevitas_vllm.quantization.kept import kept_by_a_preset
from brevitas_vllm_fixtures.building import apply_format
from sweep.tiny import tiny_config
from sweep.weights import seeded_model

CPU, SITE = torch.device("cpu"), router_site(1)
each_type = pytest.mark.parametrize("model_type", ["longcat_flash", "zaya"])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def checkpoint(model_type):
        model, folder = prepare(seeded_model(tiny_config(model_type))), tmp_path_factory.mktemp("m")
        apply_format(model, "w8a8", kept_by_a_preset(model))
        with warnings.catch_warnings(action="ignore"):
            export(model, folder)
        return Checkpoint(folder)

    return checkpoint


def at_the_router(checkpoint, change_call=lambda call: call, change_model=lambda _: None):
    """By stage and measure, whether it passes. A changed reference stands in for the engine."""
    change_model((engine := rebuilt_reference(checkpoint)).model)
    run = run_reference(engine, random_requests(engine.model.config)[1], CPU)
    (calls,) = (step.calls for step in run.recordings[0].steps)
    calls[SITE] = change_call(calls[SITE])
    found = lockstep(rebuilt_reference(checkpoint), run, CPU)
    return {(each.stage, each.measure): each.ok for each in found if each.site == SITE}


def with_weights_times(factor):
    return lambda call: replace(call, topk_weights=call.topk_weights * factor)


@each_type
def test_the_logits_may_round_but_weights_that_are_slightly_off_fail(exported, model_type):
    found = at_the_router(exported(model_type), with_weights_times(1.0001))
    assert [key for key, ok in found.items() if not ok] == [("routing", "weights of the experts")]


@each_type
def test_choosing_no_expert_without_cause_fails(exported, model_type):
    found = at_the_router(exported(model_type), with_weights_times(0))
    assert not found["routing", "tokens with other experts"]


def test_a_state_that_is_carried_wrongly_fails_at_the_logits(exported):
    def scale_the_state(model):
        gate = model.model.layers[1].mlp.gate
        gate.router_states_scale.data = gate.router_states_scale.data * 1.01

    assert not at_the_router(exported("zaya"), change_model=scale_the_state)["input", "relative"]


def test_a_choice_in_the_place_of_the_logits_is_not_compared(exported):
    def as_in_vllm(call):
        return replace(call, logits=torch.cat([call.topk_weights, call.topk_ids], 1))

    assert at_the_router(exported("zaya"), as_in_vllm) == {}
