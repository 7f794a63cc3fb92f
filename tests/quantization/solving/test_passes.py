"""All samples run together, and each layer gets the inputs that plain forward passes give it."""

from collections import defaultdict

import pytest
import torch
from transformers import CONFIG_MAPPING

from brevitas_vllm.models.names import expert_of
from brevitas_vllm.models.offloading import reporting_its_device
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm.quantization.solving.layers import FloatLayers
from brevitas_vllm.quantization.solving.passes import replacing_forwards, run_by_layer
from brevitas_vllm.quantization.solving.sensitivity import sensitivities
from brevitas_vllm_fixtures.models import MODEL_TYPES
from tests.support.solving import CPU, SAMPLES, in_memory_and_on_disk


def rows(tensors):
    return torch.cat([x.flatten(0, -2) for x in tensors])


@pytest.mark.full(but=["qwen2_moe", "idefics3"])
@pytest.mark.parametrize("name", [name for name in MODEL_TYPES if name in CONFIG_MAPPING])
def test_each_layer_is_visited_once_with_all_its_inputs_and_has_a_gradient(tmp_path, name):
    model, offloaded = in_memory_and_on_disk(tmp_path, name, torch.float32)
    names, expected, seen = linear_names(model), defaultdict(list), []
    for each in names:
        hook = lambda _, args, each=each: expected[each].append(args[0])  # noqa: E731
        model.get_submodule(each).register_forward_pre_hook(hook)
    with torch.no_grad():
        for ids in SAMPLES:
            model(input_ids=torch.tensor([ids]), use_cache=False)
    layers = FloatLayers(offloaded, CPU)

    def visit(name, inputs):
        seen.append(name)
        torch.testing.assert_close(rows(inputs.own), rows(expected[name]))
        assert torch.equal(rows(inputs.original), rows(inputs.own))
        return map(layers.forward(name), inputs.own)

    with reporting_its_device(offloaded):
        run_by_layer(offloaded, names, SAMPLES, CPU, visit, layers.forward)
        assert sorted(seen) == sorted(expected)
        found = sensitivities(layers, names, SAMPLES[:1], tmp_path)
    assert all(found[name].rows.sum() > 0 for name in seen if expert_of(name) is None)
    assert all(parameter.is_meta for parameter in offloaded.parameters())


def test_experts_that_stay_in_float_stay_offloaded(tmp_path):
    _, model = in_memory_and_on_disk(tmp_path, "mixtral", torch.float32)
    with replacing_forwards(model, {}):
        on_disk = {name for name, x in model.named_parameters() if x.is_meta}
    assert on_disk == {name for name, _ in model.named_parameters() if ".experts." in name}


def test_an_expert_has_the_same_tokens_in_both_models_and_an_error_restores_the_model(tmp_path):
    model, offloaded = in_memory_and_on_disk(tmp_path, "mixtral", torch.float32)
    layers, names = FloatLayers(offloaded, CPU), linear_names(model)

    def visit(name, inputs):
        assert inputs.original is not None
        if ".layers.1." in name and ".experts." in name:
            assert not torch.equal(rows(inputs.original), rows(inputs.own))
            raise KeyboardInterrupt
        return (-layers.forward(name)(x) for x in inputs.own)

    with pytest.raises(KeyboardInterrupt):
        run_by_layer(offloaded, names, SAMPLES, CPU, visit, layers.forward)
    ids = torch.tensor(SAMPLES[:1])
    assert torch.equal(offloaded(ids).logits, model(ids).logits)


@pytest.mark.full
@torch.no_grad()
def test_sensitivities_predict_the_divergence_that_noise_adds(tmp_path):
    model, offloaded = in_memory_and_on_disk(tmp_path, "llama", torch.float32)
    names, samples = linear_names(model), SAMPLES[:1] * 8
    found = sensitivities(FloatLayers(offloaded, CPU), names, samples, tmp_path)
    ids, generator = torch.tensor(SAMPLES[:1]), torch.Generator().manual_seed(0)
    before = model(ids).logits.double().log_softmax(-1)

    def add_noise(_, args, y):
        """What errors of 0.001 in the weight add, if each token meets other ones."""
        size = 1e-3 * args[0].norm(dim=-1, keepdim=True)
        return y + size * torch.randn(y.shape, generator=generator)

    for name in names:
        with model.get_submodule(name).register_forward_hook(add_noise):
            after = model(ids.repeat(4, 1)).logits.double().log_softmax(-1)
        measured = (before.exp() * (before - after)).sum() / 4
        predicted = 1e-6 * found[name].columns.sum() / len(samples) / 2
        assert 0.5 < predicted / measured < 2, name
