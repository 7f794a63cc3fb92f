"""Nearly all layers of the suite's checkpoints are square, and few of a trained model's are."""

import shutil

import pytest
import torch

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.errors import EngineError
from brevitas_vllm_fixtures.methods import CHECKPOINTS, METHOD_FORMATS
from tests.support.damage import config_of, tensors_of

CPU, WHOLE, DOWN_PROJ = torch.device("cpu"), 128, "model.layers.1.mlp.experts.0.down_proj"
QUICKLY = {"workloads": "short", "engine_args": {"kv_cache_memory_bytes": 1 << 26}}


def narrowed(key, x, width, input_dim):
    is_down = "down_proj" in key
    if key.endswith("weight_shape"):
        return x.new_tensor([WHOLE, width] if is_down else [width, WHOLE])
    if x.ndim == 1 and len(x) == WHOLE and is_down == key.endswith("g_idx"):
        return x[:width].clone()
    if x.ndim == 2:
        dim = input_dim if is_down else 1 - input_dim
        return x.narrow(dim, 0, -(-x.shape[dim] * width // WHOLE)).contiguous()
    return x


def with_narrow_experts(name, width, parent):
    """A copy of the checkpoint whose experts have only their first `width` channels."""
    folder = shutil.copytree(CHECKPOINTS / name, parent / name)
    with config_of(folder) as config, tensors_of(folder / "model.safetensors") as tensors:
        config["moe_intermediate_size"] = width
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] = narrowed(key, tensors[key], width, int(name not in ("gptq", "awq")))
    return folder


@pytest.mark.parametrize(
    "name",
    [x for x, row in METHOD_FORMATS.items() if "qwen" in row.architecture and not row.is_wide],
)
def test_a_narrow_layer_decodes_to_a_part_of_the_square_one(tmp_path, name):
    whole = open_checkpoint(CHECKPOINTS / name).method_layers
    layers = open_checkpoint(with_narrow_experts(name, 96, tmp_path)).method_layers
    for key, shape in (DOWN_PROJ, (WHOLE, 96)), (DOWN_PROJ.replace("down", "up"), (96, WHOLE)):
        expected = whole[key].dequantize(CPU)[: shape[0], : shape[1]]
        assert torch.equal(layers[key].dequantize(CPU), expected), key


def test_the_last_group_of_gptq_may_be_cut_short(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "gptq", tmp_path / "gptq")
    expected = open_checkpoint(folder).method_layers[DOWN_PROJ].dequantize(CPU)[:, :48]
    with tensors_of(folder / "model.safetensors") as tensors:
        for key in [key for key in tensors if key.startswith(DOWN_PROJ)]:
            tensors[key] = narrowed(key, tensors[key], 48, 0)
    assert torch.equal(open_checkpoint(folder).method_layers[DOWN_PROJ].dequantize(CPU), expected)


def test_gptq_groups_out_of_order_are_refused_whatever_the_config_says(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "gptq", tmp_path / "gptq")
    with tensors_of(folder / "model.safetensors") as tensors:
        tensors[f"{DOWN_PROJ}.g_idx"] = tensors[f"{DOWN_PROJ}.g_idx"].flip(0)
    with pytest.raises(RefusedError, match=f"{DOWN_PROJ}.* in the order of the activations"):
        open_checkpoint(folder).method_layers[DOWN_PROJ].dequantize(CPU)


@pytest.mark.full(but=["gptq"])
@pytest.mark.usefixtures("verify_on_shared_engines")
@pytest.mark.parametrize("name", ["gptq", "awq", "ct_mxfp4a16", "ct_nvfp4a16"])
def test_narrow_layers_are_verified(tmp_path, name):
    accept = METHOD_FORMATS[name].departures
    report = verify(with_narrow_experts(name, 96, tmp_path), accept=accept, **QUICKLY)
    assert report, str(report)


@pytest.mark.full(but=["ct_nvfp4a16"])
@pytest.mark.usefixtures("verify_on_shared_engines")
@pytest.mark.parametrize("name", ["ct_nvfp4a16", "modelopt_nvfp4"])
def test_experts_whose_ranks_cut_through_a_group_do_not_start(tmp_path, name):
    with pytest.raises(EngineError, match="24 input columns, which cuts through a group of 16"):
        verify(with_narrow_experts(name, 48, tmp_path), tp=2, **QUICKLY)
