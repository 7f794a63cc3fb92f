"""Faults in the classes of single ops, so that they are there in `replay`'s engine too.

Each name here is a worker extension. A worker looks it up before it builds its model.
"""

import os

import torch
from vllm.distributed import GroupCoordinator
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from brevitas_vllm.engines.job import REPLAYED_VARIABLE
from brevitas_vllm.kernels.cpu.matmul import CpuDecode
from brevitas_vllm.kernels.cpu.quantizer import CpuQuantizer
from brevitas_vllm.recorder import Recorder
from brevitas_vllm.reference_platform.attention import ReferenceAttention
from brevitas_vllm.replayer import Replayer
from brevitas_vllm.utils.patching import replaced_attributes


def without_far_keys(keys_and_mask):
    """Only a later chunk of a long prompt loses them."""
    keys, mask = keys_and_mask
    if mask.shape[-1] > max(64, mask.shape[-2]):
        mask[..., :32] = -torch.inf
    return keys, mask


def wrong_in_a_large_batch(output):
    """The probe at load time tries no such batch."""
    output[100:] *= 1.5
    return output


def changed(result):
    return tuple(map(changed, result)) if isinstance(result, tuple) else result * 1.25


def one_code_lost(result):
    if len(result.codes) == 16:
        result.codes[:, 0] = 0
    return result


def slightly_larger(result):
    return (result.float() * 1.003).to(result.dtype)


def with_tenfold_epsilon(right, norm, x, *residual):
    """It is wrong only for inputs as small as those of the probe."""
    factor = 10 if x.abs().amax(-1).min() < 2**-9 else 1
    with replaced_attributes(norm, variance_epsilon=norm.variance_epsilon * factor):
        return right(norm, x, *residual)


def with_larger_scale(right, impl, *args, **kwargs):
    with replaced_attributes(impl, scale=impl.scale * 1.01):
        return right(impl, *args, **kwargs)


# The class, its method, and what becomes of that method's result.
FAULTS = {
    "attention": (ReferenceAttention, "_mask", without_far_keys),
    "kernel": (CpuDecode, "forward", wrong_in_a_large_batch),
    "quantizer": (CpuQuantizer, "_quantize", one_code_lost),
    "float_layer": (UnquantizedLinearMethod, "apply", changed),
    "norm": (RMSNorm, "forward", changed),
    "norm_gain": (RMSNorm, "forward", slightly_larger),
    "activation": (SiluAndMul, "forward", changed),
    "rotary": (RotaryEmbedding, "forward", changed),
    "all_reduce": (GroupCoordinator, "all_reduce", torch.abs),
}
# The class, its method, and what is called in its place.
CHANGED_CALLS = {
    "norm_epsilon": (RMSNorm, "forward", with_tenfold_epsilon),
    "attention_scale": (ReferenceAttention, "forward", with_larger_scale),
}


def __getattr__(name):
    if name not in FAULTS | CHANGED_CALLS:
        raise AttributeError(name)
    owner, method, fault = (FAULTS | CHANGED_CALLS)[name]
    right = getattr(owner, method)

    def faulty(*args, **kwargs):
        return fault(right(*args, **kwargs)) if name in FAULTS else fault(right, *args, **kwargs)

    setattr(owner, method, faulty)
    return Replayer if REPLAYED_VARIABLE in os.environ else Recorder
