"""Marlin for MX weights, and for experts. vLLM's selector covers neither."""

from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...kernels.base import GroupedKernel, Kernel, Routing, values_of
from ...kernels.byte_codes import E4M3
from ...numerics.specs import ActivationSpec, FloatFormat, WeightSpec
from ...numerics.tensors import PackedWeight, Quantized
from ...vllm_compat.contracts.kernels import MARLIN_GEMM, MOE_MARLIN_GEMM
from .mixed_precision import MARLIN, EmptyLayer, fits_marlin, selected_kernels

_MXFP4, _MXFP8 = (WeightSpec(element, "group", 32) for element in (FloatFormat(2, 1, 1, 6.0), E4M3))


class MarlinMx(Kernel):
    name = "vllm_mixed"

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import (
            prepare_fp4_layer_for_marlin,
        )
        from vllm.model_executor.layers.quantization.utils.marlin_utils_fp8 import (
            prepare_mxfp8_layer_for_marlin,
        )
        from vllm.scalar_type import scalar_types

        super().__init__(weight, input_spec)
        prepare, dtype, self.weight_type = {
            _MXFP4: (prepare_fp4_layer_for_marlin, torch.uint8, scalar_types.float4_e2m1f),
            _MXFP8: (
                prepare_mxfp8_layer_for_marlin,
                torch.float8_e4m3fn,
                scalar_types.float8_e4m3fn,
            ),
        }[weight.spec]
        layer: Any = EmptyLayer(weight)
        # vLLM writes the repacked weight over this one, which other kernels may still need.
        codes = weight.packed.clone(memory_format=torch.contiguous_format).view(dtype)
        layer.register_parameter("weight", nn.Parameter(codes, requires_grad=False))
        # A power of two in bfloat16 is its e8m0 bits, followed by seven zeros.
        exponents = (weight.scale.contiguous().view(torch.int16) >> 7).byte()
        layer.register_parameter("weight_scale", nn.Parameter(exponents, requires_grad=False))
        prepare(layer)
        self.layer = EmptyLayer(weight)
        self.layer.register_buffer("codes", layer.weight.data, persistent=False)
        self.layer.register_buffer("scale", layer.weight_scale.data, persistent=False)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        from vllm import envs
        from vllm.platforms import current_platform

        return (
            weight.spec in (_MXFP4, _MXFP8)
            and weight.scale.dtype == torch.bfloat16
            and weight.packed.is_cuda
            and current_platform.is_cuda()
            and current_platform.has_device_capability(80)
            and MARLIN not in envs.VLLM_DISABLED_KERNELS
            and fits_marlin(weight)
            and weight.shard.start % 32 == 0
            and weight.has_mx_scales
        )

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        from vllm.model_executor.layers.quantization.utils.marlin_utils import get_marlin_workspace

        values, layer = values_of(x).contiguous(), self.layer
        output: Tensor = MARLIN_GEMM.get()(
            a=values,
            c=None,
            b_q_weight=layer.codes,
            b_bias=None,
            b_scales=layer.scale,
            global_scale=None,
            b_zeros=None,
            workspace=get_marlin_workspace(values.device),
            b_q_type=self.weight_type,
            size_m=len(values),
            size_n=layer.output_size,
            size_k=layer.input_size,
            use_fp32_reduce=True,
        )
        return output if bias is None else output + bias


class MarlinExperts(GroupedKernel):
    """The operator that `fused_marlin_moe` calls for each of its two matmuls.

    Calling it directly lets the probe and the recorder see each matmul by itself.
    """

    name = "vllm_mixed"
    # A subclass is made for each number of experts, and for the kernel that lays one of them out.
    experts: ClassVar[int]
    dense: ClassVar[Any]
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        self._rows = rows = len(weight.packed) // self.experts
        each = [
            self.dense(weight.take(slice(top, top + rows)), input_spec)
            for top in range(0, len(weight.packed), rows)
        ]
        self._weight_type = each[0].weight_type
        for name in "codes", "scale", "zero_point":
            is_used = name != "zero_point" or weight.spec.zero_point
            parts = [getattr(kernel.layer, name) for kernel in each if is_used]
            self.register_buffer(name, torch.stack(parts).detach() if parts else None, False)

    @staticmethod
    def variants(weight: PackedWeight, experts: int) -> list[type[Kernel]]:
        one = weight.take(slice(len(weight.packed) // experts))
        # Each expert's values must allow what the first one's do.
        if MarlinMx.supports(one, None) and weight.has_mx_scales:
            return [_for_experts(MarlinMx, experts)]
        dense = selected_kernels(one) if weight.has_whole_zero_points else []
        return [_for_experts(kind, experts) for kind in dense if kind.__name__ == MARLIN]

    @classmethod
    def supports(cls, weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return cls in cls.variants(weight, cls.experts)

    def forward(
        self, x: Tensor | Quantized, bias: Tensor | None, routing: Routing | None = None
    ) -> Tensor:
        from vllm.model_executor.layers.quantization.utils.marlin_utils import get_marlin_workspace

        assert routing is not None
        values = values_of(x).contiguous()
        output: Tensor = MOE_MARLIN_GEMM.get()(
            input=values,
            output=values.new_empty(routing.pairs, self._rows),
            b_qweight=self.codes,
            b_bias=None,
            b_scales=self.scale,
            global_scale=None,
            b_qzeros=self.zero_point,
            workspace=get_marlin_workspace(values.device),
            sorted_token_ids=routing.sorted_pairs,
            expert_ids=routing.expert_of_block,
            num_tokens_past_padded=routing.used_slots,
            topk_weights=values.new_empty(routing.pairs, dtype=torch.float32),
            moe_block_size=routing.block,
            top_k=routing.pairs // len(values),
            mul_topk_weights=False,
            b_q_type=self._weight_type,
            size_m=len(values),
            size_n=self._rows,
            size_k=values.shape[1],
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
        )
        return output


@cache
def _for_experts(dense: type[Kernel], experts: int) -> type[Kernel]:
    return type(MarlinExperts.__name__, (MarlinExperts,), {"dense": dense, "experts": experts})
