"""The reference platform's kernels for vLLM's own quantization methods."""

from ..features import Feature
from .declaring import LAYERS, MOE, Table

_KERNELS, _METHODS = "vllm.model_executor.kernels.linear", f"{LAYERS}.quantization"
_WNA16 = f"{MOE}.oracle.int_wna16"
_EMULATED = "w13 w2 w13_scale w2_scale w13_qzeros w2_qzeros"
_SUPPORTED = "quant_scheme current_device no_act_and_mul activation parallel_config"
_TO_BFLOAT16 = "It decodes the weights to bfloat16, whatever the model's dtype."

# Earlier ones have other classes for their linear kernels.
METHODS_RELEASES = ">=0.36"

_methods = Table(Feature.REFERENCE_METHODS, METHODS_RELEASES)
STATIC_FP8_QUANT = _methods.mention(
    "vllm._custom_ops:static_scaled_fp8_quant",
    why="The wheel has no such operator for a CPU, and the loaders requantize with it.",
)
MARLIN_TYPES = _methods.replacement(
    f"{_METHODS}.utils.marlin_utils:query_marlin_supported_quant_types",
    "has_zp include_fp_type device_capability",
    why="GPTQ and AWQ ask it for a GPU's capability before they look for a platform's kernels.",
)
AWQ_WITHOUT_MARLIN = _methods.attribute(
    f"{_METHODS}.auto_awq:AutoAWQLinearMethod",
    why="It needs a compiled operator, and is not the method that a GPU gets.",
)
NVFP4_WEIGHT_ONLY = _methods.attribute(
    f"{_KERNELS}:MarlinNvFp4LinearKernel",
    why="vLLM forces this kernel on NVFP4 with float activations, whatever a platform registers.",
)
TRY_BACKEND = _methods.call(
    f"{MOE}.oracle.base:MoEKernelOracle.try_backend",
    "self backend",
    why="A platform can register its own experts only for FP8.",
)
INT4_EMULATION = _methods.attribute(
    f"{MOE}.experts.int4_emulation_moe:Int4EmulationTritonExperts",
    why="vLLM asserts that the class of W4A16 experts is one of its own.",
)
EMULATE_GPTQ = _methods.replacement(
    f"{_WNA16}:_process_weights_emulation_gptq", _EMULATED, why=_TO_BFLOAT16
)
EMULATE_AWQ = _methods.replacement(
    f"{_WNA16}:_process_weights_emulation_awq", _EMULATED, why=_TO_BFLOAT16
)
_methods.call(f"{_KERNELS}:register_linear_kernel", "kernel_class platform kernel_type")
_methods.attribute(f"{_KERNELS}.fp8.block_base:Fp8BlockLinearKernel")
_methods.call(
    f"{_METHODS}.utils.w8a8_utils:prepare_int8_scaled_mm_weights", "layer config param_names"
)
_methods.attributes(f"{_KERNELS}:MPLinearLayerConfig", "partition_weight_shape group_size")
_methods.attributes(f"{MOE}.config:FusedMoEConfig", "intermediate_size_per_partition")
for _theirs, _ours, _own in (
    ("MPLinearKernel", "MixedPrecision", "apply_weights process_weights_after_loading"),
    ("Int8LinearKernel", "Int8", "apply_weights process_weights_after_loading"),
    ("Fp8LinearKernel", "Fp8", "apply_scaled_mm"),
    ("NvFp4LinearKernel", "NvFp4WeightOnly", "apply_weights process_weights_after_loading"),
    ("MxFp4LinearKernel", "MxFp4", "apply_weights process_weights_after_loading"),
):
    _methods.subclass(
        f"{_KERNELS}:{_theirs}", f"reference_platform.methods.linear:Reference{_ours}", _own
    )
_methods.subclass(
    f"{MOE}.modular_kernel:FusedMoEExpertsModular",
    "reference_platform.methods.experts:ReferenceQuantizedExperts",
    "apply workspace_shapes finalize_weight_and_reduce_impl activation_format",
    **{f"_supports_{what}": "It is abstract." for what in _SUPPORTED.split()},
)
