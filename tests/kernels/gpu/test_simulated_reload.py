"""A reload on a simulated `cuda:1`, with our Triton kernels. This also needs vLLM."""

import pytest
import torch

from tests.kernels.gpu.test_simulated_device import DISTINCT, ROWS, device, pytestmark  # noqa: F401

# isort: split
from brevitas_vllm_conformance.layer_harness import LayerHarness, Shape
from tests.support.simulated.device import GPU, is_on_gpu


@pytest.mark.parametrize("row", DISTINCT)
@pytest.mark.full(but=["w4a16", "rotation-smooth"])
def test_a_layer_takes_new_values_at_its_old_addresses(device, row):  # noqa: F811
    shape = Shape("row", 2, 96, (32,), bias=True)
    with LayerHarness(shape, [ROWS[row]], torch.bfloat16) as harness, device:
        with GPU:
            harness.start()
        stored = harness.tensors["fused"]
        suffix = "weight_packed" if "weight_packed" in stored else "weight"
        right, stored[suffix] = stored[suffix], stored[suffix].flip(0)
        harness.send_all()
        harness.finish()
        before = [x.data_ptr() for layer in harness.engine for x in layer.buffers()]
        # Loaders such as fastsafetensors bring their tensors on the device.
        stored[suffix] = right.to(GPU)
        for layer in harness.engine:
            layer.quant_method.restart_loading()
        harness.send_all()
        for rank in harness.ranks.each():
            harness.engine[rank].quant_method.reload(harness.engine[rank])
        assert [x.data_ptr() for layer in harness.engine for x in layer.buffers()] == before
        assert all(map(is_on_gpu, harness.engine[-1].buffers()))
        harness.x = harness.x.to(GPU)
        harness.check()
