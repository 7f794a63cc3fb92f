"""What our quantization methods share."""

import gc
import weakref

import torch
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from brevitas_vllm.plugin.method import empty_parameter


class Method:
    def __init__(self, layer):
        self.layer = layer

    def load(self):
        return self.layer


def test_what_vllm_records_for_reloading_does_not_keep_a_layer_alive():
    layer = torch.nn.Module()
    layer.quant_method = Method(layer)
    layer.weight_packed = empty_parameter("weight_packed", layer.quant_method.load, torch.float32)
    record_metadata_for_reloading(layer)
    assert layer.weight_packed.weight_loader() is layer
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None
