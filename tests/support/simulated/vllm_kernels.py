"""vLLM's kernels on a simulated GPU, and those of them that pass the probe for each preset.

vLLM's selector, its code that lays out weights, and our probe are real. Its compiled operators are
models, with an order of the codes that is simpler than theirs. Its kernel for 8-bit experts runs in
Triton's interpreter. Nothing is timed: the first kernel that passes wins, or the first on codes.
"""

import json
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear

from brevitas_vllm.kernels import choice
from brevitas_vllm.kernels.base import Grouping
from brevitas_vllm.kernels.gpu import launch
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import WeightSpec
from brevitas_vllm.vllm_compat import Feature, require
from tests.support.kernels.imitations import fast_accumulation, machete_weights, stream_k
from tests.support.kernels.layers import CASES, E2M1, E4M3, MXFP4, UA8, W8, Case, Layer, codes_of
from tests.support.simulated.device import GPU, SimulatedDevice

SCHEMES = {
    "w4a16": CASES["w4a16-ragged"],
    "w8a16": CASES["w8a16"],
    "w8a8": CASES["w8a8"],
    "fp8": CASES["e4m3"],
    "mxfp4": CASES["mxfp4"],
    "mxfp8": Case("", WeightSpec(E4M3, "group", 32), replace(MXFP4, element=E4M3), Shard(1)),
    "w8a8-asym": Case("", W8, replace(UA8, zero_point="integer"), Shard(1)),
}
# vLLM's selector offers these too, but they have no model here, and so cannot be probed.
UNMODELLED = "ExllamaLinearKernel,TritonW4A16LinearKernel,ConchLinearKernel"


def _fields(words, bits):
    """From [words, outputs] in GPTQ's order to [inputs, outputs]."""
    shifts = torch.arange(0, 32, bits, device=words.device)[:, None]
    return (words[:, None] >> shifts & (1 << bits) - 1).flatten(0, 1)


def _undone(permute, values):
    order = permute(torch.arange(values.numel(), device=values.device).view(values.shape))
    return values.flatten()[order.flatten().argsort()].view(values.shape)


def _marlin_weights(words, scale, zero_points, kind, rows, columns, dtype):
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales

    def unpermuted(values, size):
        values = _undone(lambda order: marlin_permute_scales(order, columns, rows, size), values)
        return values.repeat_interleave(columns // len(values), 0)

    bits, size = kind.size_bits, columns // len(scale)
    codes = _fields(words.flip(1).view(-1, rows), bits)
    if kind.is_floating_point():
        codes = codes_of(codes.cpu(), E2M1 if bits == 4 else E4M3).to(words.device)
        scale = scale.float().view(-1, 4)[:, [0, 2, 1, 3]].view(scale.shape)
    elif zero_points is None or not zero_points.numel():
        codes = codes - kind.bias
    else:
        interleaved = _fields(zero_points.T, bits).T.reshape(-1, 2, 16 // bits)
        codes = codes - unpermuted(interleaved.transpose(1, 2).reshape(scale.shape), 1)
    return (codes.to(dtype) * unpermuted(scale, size).to(dtype)).T


def marlin_gemm(a, b_q_weight, b_scales, b_zeros, b_q_type, size_n, size_k, **_):
    return linear(
        a, _marlin_weights(b_q_weight, b_scales, b_zeros, b_q_type, size_n, size_k, a.dtype)
    )


def _marlin_operator(a, words, bias, scale, global_scale, zero_points, workspace, kind, **sizes):
    from vllm.scalar_type import ScalarType

    return marlin_gemm(a, words, scale, zero_points, ScalarType.from_id(kind), **sizes)


def moe_wna16_marlin_gemm(*, output, sorted_token_ids, moe_block_size, top_k, **given):
    used = int(given["num_tokens_past_padded"])
    stacked = [given.pop(name) for name in ("b_qweight", "b_scales", "b_qzeros")]
    for block, pairs in enumerate(sorted_token_ids[:used].view(-1, moe_block_size)):
        expert, pairs = int(given["expert_ids"][block]), pairs[pairs < len(output)].long()
        own = (tensor if tensor is None else tensor[expert] for tensor in stacked)
        output[pairs] = marlin_gemm(given["input"][pairs // top_k], *own, **given)
    return output


def machete_mm(a, b_q, b_type, b_group_scales, b_group_zeros, b_group_size):
    zeros = torch.zeros_like(b_group_scales) if b_group_zeros is None else b_group_zeros
    parts = (
        part.repeat_interleave(a.shape[1] // len(zeros), 0) for part in (b_group_scales, zeros)
    )
    return a @ machete_weights(_fields(b_q.flip(1), b_type.size_bits) - b_type.bias, *parts)


def prepare_and_transform_humming_tensors(tensors, shape_n, shape_k, weight_schema, **given):
    """Humming's own schema checks the tensors. They keep their layout."""
    from vllm.utils.humming import InputQuantizationMode

    weight_schema.validate_tensors(tensors, shape_n, shape_k, param_dtype=given["torch_dtype"])
    bits = weight_schema.b_dtype.num_bits
    config = SimpleNamespace(bits=bits, input_quant_mode=InputQuantizationMode.Disabled)
    return config, {name: tensor.clone() for name, tensor in tensors.items()}


def humming_forward(config, inputs, weight, weight_scale, zero_point, compute_config, **_):
    def by_column(values):
        return values.repeat_interleave(inputs.shape[1] // values.shape[1], 1)

    middle = 1 << config.bits - 1
    middle = middle if zero_point is None else by_column(_fields(zero_point, config.bits))
    codes = _fields(weight.T, config.bits).T - middle
    slices = 1 if json.loads(compute_config)["use_batch_invariant"] else 4
    return stream_k(inputs, codes.to(inputs.dtype) * by_column(weight_scale), slices)


def cutlass_scaled_mm_azp(a, b, scale_a, scale_b, out_dtype, azp_adj, azp, bias):
    is_fast = a.is_floating_point() and torch.cuda.get_device_capability()[0] == 9
    sums = fast_accumulation(a, b.T) if is_fast else a.double() @ b.double()
    output = (sums - azp * azp_adj).float() * scale_a * scale_b.T
    return (output if bias is None else output + bias).to(out_dtype)


OPERATORS = {
    "gptq_marlin_repack": lambda b_q_weight, size_k, **_: b_q_weight.view(size_k // 16, -1).flip(1),
    "marlin_gemm": marlin_gemm,
    "moe_wna16_marlin_gemm": moe_wna16_marlin_gemm,
    "machete_prepack_B": lambda words, **_: words.flip(1),
    "machete_mm": machete_mm,
    "cutlass_scaled_mm": lambda *given: cutlass_scaled_mm_azp(*given[:5], 0, 0, given[5]),
    "cutlass_scaled_mm_azp": cutlass_scaled_mm_azp,
}


def _on_the_cpu(function):
    def call(*arguments, **keywords):
        with torch._C.DisableTorchFunction():
            return function(*arguments, **keywords)

    return call


def _replace_operators(patch):
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.utils import humming

    # The contracts are about the real operators, and are checked only once.
    require(Feature.VLLM_KERNELS)
    for name, model in OPERATORS.items():
        patch.setattr(_custom_ops, name, model)
    for model in prepare_and_transform_humming_tensors, humming_forward:
        patch.setitem(vars(humming), model.__name__, model)
    # Humming asks this whether symmetric codes fit its sign-and-magnitude type.
    patch.setattr("humming.ops.convert_weight", lambda *_, check_only: torch.tensor(False))
    for module, name in (fused_moe, "invoke_fused_moe_triton_kernel"), (launch, "launch"):
        patch.setattr(module, name, _on_the_cpu(getattr(module, name)))
    patch.setattr(torch.ops.vllm, "marlin_gemm", _marlin_operator)
    # tests/kernels/gpu probes our own kernels, which is slow in the interpreter.
    patch.setattr(choice, "fault_with_either", lambda probe: None)
    patch.setattr(choice, "TOKENS_FOR_VLLM", (1, 16))
    patch.setattr(choice, "times_of", lambda kinds, *_: {x: [2 - x.takes_codes] * 3 for x in kinds})
    patch.setattr(torch.cuda, "device", nullcontext)
    patch.setattr(torch.cuda, "get_device_name", lambda *_: "simulated")


@contextmanager
def imitated_kernels():
    """A simulated device, on which vLLM's compiled operators are our imitations."""
    with pytest.MonkeyPatch.context() as patch:
        _replace_operators(patch)
        patch.setattr(choice, "_faults", {})
        is_amd = torch.cuda.get_device_properties(0).gcnArchName
        patch.setattr(torch.version, "hip", "7.0" if is_amd else None)
        yield patch


def probe_faults():
    return [f"{name}: {fault}" for (name, _), fault in choice._faults.items() if fault]


def _check_reload(kernel, weight, input_spec):
    from brevitas_vllm.plugin.in_place import copy_in_place

    other = replace(weight, packed=weight.packed.flip(0), scale=weight.scale * 2)
    fresh = type(kernel)(other, input_spec)
    pairs = zip(*([*each.parameters(), *each.buffers()] for each in (kernel, fresh)), strict=True)
    differing = [pair for pair in pairs if not torch.equal(*pair)]
    copy_in_place(kernel, fresh, "layer")
    assert differing
    assert all(torch.equal(*pair) for pair in differing)


def _passing(weight, input_spec, grouping):
    """The names of vLLM's kernels that pass. Each kernel keeps the weight and can be reloaded."""
    kinds = choice._Matmul(weight, input_spec, grouping, None).candidates()
    for kind in kinds:
        own = weight.take(torch.arange(len(weight.packed), device=GPU))
        kernel = kind(own, input_spec)
        assert torch.equal(own.packed, weight.packed)
        _check_reload(kernel, weight, input_spec)
    names = (kind.__name__ for kind in kinds if kind.name.startswith("vllm_"))
    return " ".join(name.removesuffix("LinearKernel") for name in names)


def passing_kernels():
    """For each scheme, the kernels for a linear layer and for experts, and the probe's faults."""
    from vllm import envs
    from vllm.distributed import parallel_state
    from vllm.utils.torch_utils import set_default_torch_dtype

    found = {}
    with imitated_kernels() as patch:
        patch.setattr(envs, "VLLM_DISABLED_KERNELS", UNMODELLED.split(","))
        patch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0))
        for name, case in SCHEMES.items():
            # The interpreter runs vLLM's kernel only in float16, and Marlin's MX needs bfloat16.
            dtype = torch.float16 if name in ("w8a8", "fp8") else torch.bfloat16
            shard = Shard(1024 if name == "fp8" else 256)
            scale = 2.0**-8 if name.startswith("mx") else 0.01
            packed = Layer((), replace(case, shard=shard), dtype, 128, scale=scale).packed
            with SimulatedDevice(), set_default_torch_dtype(dtype):
                tensors = {k: v.to(GPU) for k, v in vars(packed).items() if torch.is_tensor(v)}
                weight = replace(packed, **tensors)
                found[name] = [_passing(weight, case.input, x) for x in (None, Grouping(2, 2))]
        return found, probe_faults()
