"""The kernels of linear layers, in the classes that vLLM has for a platform's own."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from vllm.model_executor.kernels.linear import (
    EmulationNvFp4LinearKernel,
    Fp8LinearKernel,
    Int8LinearKernel,
    MPLinearKernel,
    MxFp4LinearKernel,
    NvFp4LinearKernel,
    register_linear_kernel,
)
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQMarlinLinearMethod
from vllm.model_executor.layers.quantization.utils.w8a8_utils import prepare_int8_scaled_mm_weights
from vllm.platforms.interface import PlatformEnum

from ...vllm_compat.contracts.reference_methods import (
    AWQ_WITHOUT_MARLIN,
    MARLIN_TYPES,
    NVFP4_WEIGHT_ONLY,
    STATIC_FP8_QUANT,
)
from ...vllm_compat.operators import implement
from . import formats


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return linear(x.float(), weight, None if bias is None else bias.float()).to(dtype)


class _Anywhere:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None


class ReferenceMixedPrecision(_Anywhere, MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        fits = config.weight_type.is_integer() and config.weight_type.size_bits in (2, 4, 8)
        return fits and config.act_type.itemsize > 1, "it has only W2A16, W4A16 and W8A16"

    def process_weights_after_loading(self, layer: Any) -> None:
        """Each method has its own order of dimensions, which its parameters name."""
        formats.require_whole_groups(self.config.partition_weight_shape[0], self.config.group_size)
        names = self.w_q_name, self.w_s_name, self.w_zp_name
        self._used = [name for name in names[: 2 + self.config.zero_points] if name]
        self._output_dims = [getattr(layer, name).output_dim for name in self._used]

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        pairs = zip(self._used, self._output_dims, strict=True)
        words, scale, *zeros = (getattr(layer, name).data.movedim(dim, 0) for name, dim in pairs)
        kind = self.config.weight_type
        codes = formats.unpacked(words, kind.size_bits)[:, : x.shape[-1]]
        zero = formats.unpacked(zeros[0], kind.size_bits, 0)[: len(codes)] if zeros else kind.bias
        return _linear(x, formats.times_groups(codes, scale, zero), bias, x.dtype)


class ReferenceInt8(_Anywhere, Int8LinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        prepare_int8_scaled_mm_weights(layer, self.config, self.layer_param_names)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        signed = self.config.input_symmetric
        values = formats.fake_int8(x, layer.input_scale, layer.input_zero_point, signed=signed)
        return _linear(values, layer.weight.T * layer.weight_scale.view(-1, 1), bias, x.dtype)


class ReferenceFp8(_Anywhere, Fp8LinearKernel):
    """vLLM's base class quantizes the input."""

    def apply_scaled_mm(
        self,
        *,
        A: Tensor,  # noqa: N803
        B: Tensor,  # noqa: N803
        out_dtype: torch.dtype,
        As: Tensor,  # noqa: N803
        Bs: Tensor,  # noqa: N803
        bias: Tensor | None,
        output_shape: Sequence[int],
    ) -> Tensor:
        weight = B.T.float() * Bs.view(-1, 1)
        return _linear(A.float() * As, weight, bias, out_dtype).view(*output_shape)


class ReferenceFp8Block(_Anywhere, Fp8BlockLinearKernel):
    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:  # noqa: N803
        x = formats.times_blocks(A, As, *self.config.activation_quant_key.scale.group_shape)
        return linear(x, formats.times_blocks(B, Bs, *self.weight_group_shape))


class ReferenceNvFp4WeightOnly(_Anywhere, NvFp4LinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        formats.require_whole_groups(2 * layer.weight.shape[1], formats.NVFP4_GROUP)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = formats.from_fp4(layer.weight, layer.weight_scale) * layer.weight_global_scale
        return _linear(x, weight, bias, x.dtype)


class ReferenceMxFp4(_Anywhere, MxFp4LinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        formats.require_whole_groups(2 * layer.weight.shape[1], formats.MXFP4_GROUP)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        values = formats.fake_mxfp4(x) if self.config.activation_quant_key else x
        return _linear(values, formats.from_fp4(layer.weight, layer.weight_scale), bias, x.dtype)


_KERNELS: dict[str, Any] = {
    "mp": ReferenceMixedPrecision,
    "int8": ReferenceInt8,
    "fp8": ReferenceFp8,
    "fp8_block": ReferenceFp8Block,
    "nvfp4": EmulationNvFp4LinearKernel,
    "mxfp4": ReferenceMxFp4,
}


def static_scaled_fp8_quant(output: Tensor, x: Tensor, scale: Tensor, group_shape: Any) -> None:
    output.copy_(formats.to_fp8(x, scale))


def _as_on_a_gpu(query: Any, has_zp: Any = None, with_floats: bool = True, _: Any = None) -> Any:
    return query(has_zp, with_floats, 80)


@cache
def install() -> None:
    for kind, kernel in _KERNELS.items():
        register_linear_kernel(kernel, PlatformEnum.OOT, kind)
    implement(STATIC_FP8_QUANT, static_scaled_fp8_quant)
    MARLIN_TYPES.wrap(_as_on_a_gpu)
    AWQ_WITHOUT_MARLIN.set(AutoAWQMarlinLinearMethod)
    NVFP4_WEIGHT_ONLY.set(ReferenceNvFp4WeightOnly)
