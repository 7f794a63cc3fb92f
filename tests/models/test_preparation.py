import copy

import pytest
import torch
from torch import nn

from brevitas_vllm import prepare
from brevitas_vllm.models.experts import as_separate_experts, fused_again
from brevitas_vllm.numerics.bounds import SAME_IN_FLOAT64, compare_relative
from brevitas_vllm.quantization.linears import linear_names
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
        ("gpt_oss", 4 + 4 * 3),
        ("llama4", 4 + 5 * 3),
        ("nemotron_h", 2 + 2 + 5 * 2),
    ],
)
@torch.no_grad()
def test_every_weight_becomes_a_plain_layer_and_the_outputs_stay(architecture, layers):
    model = tiny_model(architecture, torch.float32, 1 + (architecture == "nemotron_h")).double()
    model.config._experts_implementation = "eager"
    prepared = prepare(prepare(copy.deepcopy(model)))
    assert len(linear_names(prepared)) == layers
    assert not any(module.training for module in prepared.modules())
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in prepared.parameters())
    logits = [each(input_ids=TOKENS, use_cache=False).logits[0] for each in (prepared, model)]
    assert compare_relative(*logits, SAME_IN_FLOAT64).ok


def test_a_subclass_that_computes_something_else_is_left():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    quantized = apply_row(nn.Linear(8, 8), SCHEMES["w8a8"])
    layers = [Doubled(8, 8), quantized]
    assert list(prepare(nn.Sequential(*layers))) == layers


def test_experts_with_a_further_parameter_are_left():
    block = tiny_model("mixtral", torch.float32, blocks=1).model.layers[0].mlp
    experts = block.experts
    experts.scales = nn.Parameter(torch.ones(4))
    assert prepare(block).experts is experts


@pytest.mark.parametrize("concatenated", [True, False])
def test_float_experts_are_fused_again_as_they_were(concatenated):
    fused = tiny_model("gpt_oss", torch.float32, blocks=1).model.layers[0].mlp.experts
    fused.is_concatenated = concatenated
    again = dict(fused_again(as_separate_experts(fused), torch.detach))
    torch.testing.assert_close(again, dict(fused.named_parameters()), rtol=0, atol=0)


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
