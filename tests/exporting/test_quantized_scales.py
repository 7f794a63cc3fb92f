"""Quantizers whose scales are quantized, against Brevitas' own forward."""

import pytest
import torch
from brevitas.nn import QuantIdentity, QuantLinear
from torch import nn

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.exporting.live.layers import export_layer
from brevitas_vllm.exporting.live.live_layer import LiveLayer
from brevitas_vllm.exporting.live.quant_model import QuantModule
from brevitas_vllm.kernels.choice import QUANTIZERS
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.tensors import count_differences, mismatches
from brevitas_vllm.quantization.attention import insert_eagerly, quantized_sdpa
from brevitas_vllm.quantization.nvfp4 import input_quantizer
from brevitas_vllm_fixtures.building import LayerQuantization, apply_plan, apply_row, calibrate
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.quantized_scales import (
    CALIBRATED,
    E2M1,
    QUANTIZED_SCALES,
    constant,
    scales_by,
)
from brevitas_vllm_fixtures.schemes import STATIC
from tests.support.comparing import failures

pytestmark = pytest.mark.filterwarnings("ignore:Besides any embedding")

CPU, DTYPES = torch.device("cpu"), [torch.bfloat16, torch.float16, torch.float32]
UP = "model.layers.0.mlp.up_proj"


def nvfp4_layer(largest, dtype):
    layer = QuantLinear(32, 1, weight_quant=None, input_quant=input_quantizer(largest), dtype=dtype)
    return export_layer("layer", QuantModule(layer.to(dtype).eval(), 32), dtype)[1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.full(but=["torch.float16"])
def test_nvfp4_inputs_have_one_scheme_and_keep_zeros_and_the_largest_value(dtype):
    layers = {largest: nvfp4_layer(largest, dtype) for largest in (0.0, 0.003, 7.0, 20000.0)}
    assert len({layer.scheme for layer in layers.values()}) == 1
    for largest, layer in layers.items():
        x = torch.tensor([[0.0] * 16 + [2 * largest] * 16], dtype=dtype)
        torch.testing.assert_close(layer(x).x, x, rtol=2**-4, atol=0)
        assert layer.tensors["input_scale"].float().frexp().mantissa == 0.5


def test_a_calibration_that_overflowed_is_refused():
    with pytest.raises(RefusedError, match="reached inf in calibration"):
        input_quantizer(torch.inf)


@pytest.mark.parametrize("row", [name for name in QUANTIZED_SCALES if "weight" not in name])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.full(but=["torch.bfloat16-e4m3-scales"])
def test_every_statistic_gets_the_scale_of_brevitas(row, dtype):
    module = QuantModule(apply_row(nn.Linear(4, 1, dtype=dtype), QUANTIZED_SCALES[row]), 4)
    stored = export_layer("layer", module, dtype)[1]
    peaks = torch.arange(1 << 16).short().view(dtype if dtype.itemsize == 2 else torch.bfloat16)
    x = peaks[:, None].to(dtype) * torch.tensor([1, -0.7, 0.3, 0], dtype=dtype)
    theirs, spec = LiveLayer(module, CPU)(x), stored.scheme.input
    for kind in (kind for kind in QUANTIZERS if kind.supports(spec, dtype, CPU)):
        quantizer = kind(spec, Shard(4), None)
        quantizer.with_values = True
        ours = quantizer(x, stored.tensors["input_scale"], None)
        assert not any(count_differences(ours, theirs.quantized).values()), kind.name
        assert mismatches(ours.dequantize(), theirs.x) == 0, kind.name


def test_quantized_scales_of_weights_need_no_new_format(tmp_path):
    model = tiny_model("llama", torch.bfloat16, 1)
    export(apply_plan(model, {UP: QUANTIZED_SCALES["e4m3-weight-scales"]}), tmp_path)
    assert Checkpoint(tmp_path).manifest.format_version == 1


@pytest.mark.full
def test_outputs_and_attention_operands_are_served(engines, tmp_path):
    model = tiny_model("llama", torch.bfloat16, 1)
    outputs = E2M1 | {"input_kwargs": scales_by(constant(1.7, CALIBRATED))}
    apply_plan(model, {UP: LayerQuantization({}, output=outputs)})
    module = quantized_sdpa(STATIC | {"attn_quant_config": "qkv"})
    insert_eagerly(model.model.layers[0].self_attn, module.bfloat16())
    calibrate(model, [module], torch.arange(16)[None])
    module.q_scaled_quant = QuantIdentity(input_quantizer(1.0)).bfloat16().eval()
    module.v_quant = QuantIdentity(input_quantizer(9.0)).bfloat16().eval()
    export(model, tmp_path)
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.manifest.format_version == 3
    assert sum(bool(x.scheme.input.scale_quantizer) for x in checkpoint.operands.values()) == 2
    assert failures(engines, model, tmp_path) == []
