import copy

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from brevitas_vllm import prepare
from brevitas_vllm.numerics.bounds import SAME_IN_FLOAT64, compare_relative
from brevitas_vllm.quantize.apply import linear_names
from brevitas_vllm_fixtures.building import apply_row
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import SCHEMES

TOKENS = torch.arange(3, 40)[None]


@pytest.mark.parametrize(
    ("architecture", "layers"),
    [
        ("gpt2", 4),
        ("falcon_new", 4),
        ("baichuan", 5),
        ("mixtral", 4 + 4 * 3),
        ("qwen2_moe", 4 + 5 * 3 + 1),
        ("hunyuan_v1_moe", 4 + 5 * 3),
    ],
)
@torch.no_grad()
def test_every_weight_becomes_a_plain_layer_and_the_outputs_stay(architecture, layers):
    model = tiny_model(architecture, torch.float32, blocks=1).double()
    model.config._experts_implementation = "eager"
    prepared = prepare(prepare(copy.deepcopy(model)))
    assert len(linear_names(prepared)) == layers
    assert not any(module.training for module in prepared.modules())
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in prepared.parameters())
    logits = [each(input_ids=TOKENS).logits[0] for each in (prepared, model)]
    assert compare_relative(*logits, SAME_IN_FLOAT64).ok


def test_a_subclass_that_computes_something_else_is_left():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    quantized = apply_row(nn.Linear(8, 8), SCHEMES["w8a8"])
    layers = [Doubled(8, 8), quantized]
    assert list(prepare(nn.Sequential(*layers))) == layers


def test_experts_of_another_form_are_left():
    shape = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_local_experts": 4}
    config = AutoConfig.for_model("gpt_oss", vocab_size=16, num_hidden_layers=1, **shape)
    block = AutoModelForCausalLM.from_config(config).model.layers[0].mlp
    experts = block.experts
    assert prepare(block).experts is experts


def test_a_tied_head_stays_tied():
    model = prepare(tiny_model("gpt2", torch.float32, blocks=1))
    assert model.lm_head.weight is model.transformer.wte.weight


def test_an_expert_is_called_only_on_its_own_tokens():
    experts = prepare(tiny_model("mixtral", torch.float32, blocks=1)).model.layers[0].mlp.experts
    seen = {}
    for number, expert in enumerate(experts):
        expert.register_forward_pre_hook(lambda _, x, n=number: seen.update({n: x[0].shape[1]}))
    experts(torch.ones(3, 192), torch.tensor([[0, 3], [3, 0], [3, 1]]), torch.ones(3, 2))
    assert seen == {0: 2, 1: 1, 3: 3}
