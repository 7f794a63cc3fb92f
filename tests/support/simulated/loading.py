"""Loads a Brevitas checkpoint onto the simulated device, as the first rank of an engine would."""

import torch
from torch.overrides import TorchFunctionMode

from brevitas_vllm.kernels import choice
from brevitas_vllm.plugin.loading import model_loader
from brevitas_vllm.plugin.method import served_layers
from tests.support.simulated.device import GPU, SimulatedDevice
from tests.support.simulated.vllm_kernels import imitated_kernels


class _OnOurGpu(TorchFunctionMode):
    """vLLM allocates some tensors on "cuda", which in a worker is that rank's device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if isinstance(device := kwargs.get("device"), int) or "cuda" in str(device):
            kwargs["device"] = GPU
        return function(*args, **kwargs)


def loaded_model(config):
    """Also returns the names of its kernels, which are chosen and laid out but not probed."""
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    with imitated_kernels() as patch, SimulatedDevice(), _OnOurGpu():
        patch.setattr(choice, "matmul_fault", lambda *_: None)
        if config.parallel_config.pipeline_parallel_size > 1:
            # The other stages, which serve the other layers, are not built.
            patch.setattr(model_loader, "check_all_layers_are_served", lambda *_: None)
        with torch.device(GPU):
            model = initialize_model(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        for layer in served_layers(model):
            layer.quant_method.process_weights_after_loading(layer)
    names = {name for x in model.modules() for name in getattr(x, "kernel_names", ())}
    return model, sorted(names)
