"""vLLM's kernels. Without them, ours serve."""

from ..features import Feature
from .declaring import LAYERS, MOE, Table

_UTILS = f"{LAYERS}.quantization.utils"
_MARLIN = (
    "b_bias= b_scales= global_scale= workspace= b_q_type= size_m= size_n= size_k= use_fp32_reduce="
)
_CODES = "vLLM's public layers around this operator would quantize in their own way."

_kernels = Table(Feature.VLLM_KERNELS)
CUTLASS_SCALED_MM = _kernels.call(
    "vllm._custom_ops:cutlass_scaled_mm", "a b scale_a scale_b out_dtype bias", why=_CODES
)
CUTLASS_SCALED_MM_AZP = _kernels.call(
    "vllm._custom_ops:cutlass_scaled_mm_azp",
    "a b scale_a scale_b out_dtype azp_adj azp bias",
    why=_CODES,
)
MARLIN_GEMM = _kernels.call(
    "vllm._custom_ops:marlin_gemm",
    f"a= c= b_q_weight= b_zeros= {_MARLIN}",
    why="vLLM's selector has no kernel for MX weights.",
)
MOE_MARLIN_GEMM = _kernels.call(
    "vllm._custom_ops:moe_wna16_marlin_gemm",
    "input= output= b_qweight= b_qzeros= sorted_token_ids= expert_ids= num_tokens_past_padded= "
    "topk_weights= moe_block_size= top_k= mul_topk_weights= use_atomic_add= is_zp_float= "
    + _MARLIN,
    why="The public function runs both matmuls, and our quantizer must come between them.",
)
_kernels.call(
    f"{MOE}.fused_moe:invoke_fused_moe_triton_kernel",
    "A= B= C= A_scale= B_scale= topk_weights= sorted_token_ids= expert_ids= top_k= config= "
    "num_tokens_post_padded= mul_routed_weight= compute_type= use_fp8_w8a8= use_int8_w8a8= "
    "use_int8_w8a16= use_int4_w4a16= per_channel_quant=",
)
_kernels.call("vllm.model_executor.kernels.linear:choose_mp_linear_kernel", "config")
_kernels.call(
    "vllm.model_executor.kernels.linear:MPLinearLayerConfig",
    "full_weight_shape= partition_weight_shape= weight_type= act_type= group_size= zero_points=",
)
_kernels.call(f"{_UTILS}.marlin_utils:get_marlin_workspace", "device")
_kernels.call(f"{_UTILS}.marlin_utils_fp4:prepare_fp4_layer_for_marlin", "layer")
_kernels.call(f"{_UTILS}.marlin_utils_fp8:prepare_mxfp8_layer_for_marlin", "layer")
_kernels.attribute("vllm.envs:VLLM_DISABLED_KERNELS")
