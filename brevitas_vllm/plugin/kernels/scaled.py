"""vLLM's kernels for int8 and FP8 codes. Its selectors for these would quantize their own way."""

import torch
from torch import Tensor

from ...kernels.base import GroupedKernel, Kernel, Routing
from ...kernels.byte_codes import ByteCodes, byte_codes, byte_weight, multiplies_bytes
from ...kernels.gpu.tiles import gpu_of, tile_for
from ...numerics.specs import ActivationSpec
from ...numerics.tensors import PackedWeight, Quantized
from ...vllm_compat.contracts.kernels import CUTLASS_SCALED_MM, CUTLASS_SCALED_MM_AZP


class _Scaled(Kernel):
    name = "vllm_scaled"
    takes_codes = True
    keeps_layout = True
    codes: Tensor
    scale: Tensor

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        assert input_spec is not None
        self._input_element, self._dtype = input_spec.element, weight.scale.dtype
        self.register_buffer("codes", byte_weight(weight), persistent=False)
        self.register_buffer("scale", weight.scale.float().contiguous(), persistent=False)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        on_gpu = weight.packed.is_cuda and weight.scale.itemsize == 2
        return on_gpu and multiplies_bytes(weight, input_spec) and not weight.spec.zero_point

    def _bytes(self, x: Tensor | Quantized) -> ByteCodes:
        assert isinstance(x, Quantized)
        return byte_codes(x, self._input_element)


def has_int8_cutlass() -> bool:
    """vLLM has no query for this. Its kernels are for Turing to Hopper, and raise elsewhere."""
    from vllm.platforms import current_platform

    has = current_platform.has_device_capability
    return current_platform.is_cuda() and has(75) and not has(100)


def _has_cutlass_for(weight: PackedWeight) -> bool:
    from vllm.model_executor.layers.quantization.utils.w8a8_utils import cutlass_fp8_supported
    from vllm.platforms import current_platform

    if not current_platform.is_cuda() or any(size % 16 for size in weight.packed.shape):
        return False
    return has_int8_cutlass() if weight.spec.element.kind == "int" else cutlass_fp8_supported()


class Cutlass(_Scaled):
    row_sums: Tensor | None

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        asymmetric = input_spec is not None and input_spec.zero_point
        row_sums = self.codes.sum(1, dtype=torch.int32)[None] if asymmetric else None
        self.register_buffer("row_sums", row_sums, persistent=False)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        whole = input_spec is not None and input_spec.zero_point != "fractional"
        return whole and _Scaled.supports(weight, input_spec) and _has_cutlass_for(weight)

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        x = self._bytes(x)
        if not len(x.codes):
            return x.codes.new_empty(0, len(self.codes), dtype=self._dtype)
        operands = x.codes.contiguous(), self.codes.T, x.token_scale, self.scale, self._dtype
        output: Tensor = (
            CUTLASS_SCALED_MM.get()(*operands, bias)
            if self.row_sums is None
            else CUTLASS_SCALED_MM_AZP.get()(*operands, self.row_sums, x.nearest, bias)
        )
        return output


class FusedMoe(_Scaled, GroupedKernel):
    """vLLM's Triton kernel for experts. It has no zero-points, and knows nothing of FNUZ's bias."""

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        if not (input_spec and _Scaled.supports(weight, input_spec)) or input_spec.zero_point:
            return False
        has_fp8 = gpu_of(weight.packed.device).fp8 == torch.float8_e4m3fn
        return weight.spec.element.kind == "int" or has_fp8

    def forward(
        self, x: Tensor | Quantized, bias: Tensor | None, routing: Routing | None = None
    ) -> Tensor:
        import triton.language as tl
        from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

        assert routing is not None
        x, codes = self._bytes(x), self.codes.unflatten(0, (routing.experts, -1))
        top_k, is_int = routing.pairs // len(x.codes), codes.dtype == torch.int8
        out: Tensor = codes.new_empty(len(x.codes), top_k, codes.shape[1], dtype=self._dtype)
        tile = tile_for("int8" if is_int else "fp8", routing.block, gpu_of(codes.device))
        invoke_fused_moe_triton_kernel(
            A=x.codes.contiguous(),
            B=codes,
            C=out,
            A_scale=x.token_scale,
            B_scale=self.scale.unflatten(0, (routing.experts, -1)),
            topk_weights=None,
            sorted_token_ids=routing.sorted_pairs,
            expert_ids=routing.expert_of_block,
            num_tokens_post_padded=routing.used_slots,
            mul_routed_weight=False,
            top_k=top_k,
            config={
                "BLOCK_SIZE_M": routing.block,
                "BLOCK_SIZE_N": tile.block_rows,
                "BLOCK_SIZE_K": tile.block_columns,
                "GROUP_SIZE_M": 1,
                "num_warps": tile.num_warps,
                "num_stages": tile.num_stages,
            },
            compute_type=tl.bfloat16 if self._dtype == torch.bfloat16 else tl.float16,
            use_fp8_w8a8=not is_int,
            use_int8_w8a8=is_int,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=True,
        )
        return out.flatten(0, 1)
