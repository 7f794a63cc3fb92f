"""`python -m tests.support.stock_vllm GPU DIR... [OPTION...]`: loads models without the plugin.

vLLM's platform is told which device it has, so it chooses its schemes and kernels as there, and its
own loaders fill them on the CPU. No kernel runs. Beside each folder goes `vllm.pt`, with each
quantized layer's kernel and, for a linear layer, the weight that was loaded. If vLLM finds no
kernel, it has vLLM's message. Each OPTION is `--name=text`, for an engine argument.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import torch

from brevitas_vllm.utils.garbage import collect_less_often
from tests.support.simulated.gpus import (
    GPUS,
    AllocatingOnTheCpu,
    as_first_rank,
    describe_to_humming,
    simulate,
)


def loaded_nvfp4_weight(layer):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    assert layer.scheme.use_a16
    rows, width = layer.weight_packed.shape
    codes = unpack_fp4_from_uint8(layer.weight_packed.data, rows, 2 * width, torch.float32)
    # vLLM keeps only the largest global scale of a fused layer.
    scales = layer.weight_scale.float() / layer.weight_global_scale.max()
    return (codes * scales.repeat_interleave(16, 1)).to(layer.params_dtype)


def loaded_weight(layer):
    from vllm.model_executor.layers.quantization.compressed_tensors import schemes

    if isinstance(layer.scheme, schemes.CompressedTensorsW8A16Fp8):
        return layer.weight.to(layer.orig_dtype) * layer.weight_scale.to(layer.orig_dtype)
    if isinstance(layer.scheme, schemes.CompressedTensorsW4A4Fp4):
        return loaded_nvfp4_weight(layer)
    # Without a kernel, vLLM dequantizes the weight in torch.
    layer.scheme.kernel = None
    schemes.compressed_tensors_wNa16.matmul_batch_invariant = lambda _, weight: weight.T
    return layer.scheme.apply_weights(layer, torch.empty(0, dtype=layer.params_dtype), None)


def load(folder, options):
    from vllm import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    options = options | {"skip_tokenizer_init": not (folder / "tokenizer_config.json").exists()}
    config = EngineArgs(str(folder), enforce_eager=True, **options).create_engine_config()
    config.device_config.device = torch.device("cpu")
    dtype = config.model_config.dtype
    with as_first_rank(config), set_default_torch_dtype(dtype), AllocatingOnTheCpu():
        model = initialize_model(config)
        loader = get_model_loader(config.load_config)
        loaded = model.load_weights(loader.get_all_weights(config.model_config, model))
    # vLLM does not check this itself for a quantized model.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(parameters.get(name)) for name in loaded}
    missing = [name for name, p in parameters.items() if id(p) not in filled and p.numel() > 1]
    # vLLM makes these for NVFP4 experts even if their inputs stay in float.
    missing = [name for name in missing if not name.endswith("_input_global_scale")]
    assert not missing, (folder, missing)
    found = {}
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "scheme", None):
            kernel = getattr(scheme, "kernel", None) or scheme.linear_kernel
            found[name] = type(kernel).__name__, loaded_weight(layer).detach()
        for key in "wna16_backend", "nvfp4_backend":
            if experts := getattr(getattr(layer, "quant_method", None), key, None):
                found[name] = experts.name, None
    return found


def main(gpu, *arguments):
    pairs = (x[2:].replace("-", "_").split("=") for x in arguments if x.startswith("--"))
    options, folders = dict(pairs), [x for x in arguments if not x.startswith("--")]
    with tempfile.TemporaryDirectory() as scratch:
        simulate(GPUS[gpu], Path(scratch))
        describe_to_humming(GPUS[gpu])
        if GPUS[gpu].architecture:
            from vllm.v1.attention.backends import fa_utils

            # On ROCm, no model with MLA is built without flash-attn, which vLLM's images have.
            fa_utils._ROCM_FLASH_ATTN_AVAILABLE = True
        from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda fn: fn()
        for folder in map(Path, folders):
            try:
                found = load(folder, options)
            except (ValueError, RuntimeError, AssertionError) as error:
                if not re.search("Failed to find a kernel|Marlin FP4 not available", str(error)):
                    raise
                found = str(error)
            torch.save(found, folder.parent / "vllm.pt")
        assert "brevitas" not in QUANTIZATION_METHODS


if __name__ == "__main__":
    os.environ["VLLM_PLUGINS"] = ""
    collect_less_often()
    main(*sys.argv[1:])
