"""What vLLM may assume about the reference platform."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum

from ..utils.patching import set_attributes
from ..vllm_compat import Feature, require
from ..vllm_compat.contracts.reference_methods import METHODS_RELEASES
from ..vllm_compat.contracts.reference_platform import UNSUPPORTED_ON_CPU
from ..vllm_compat.versions import is_among
from .gaps import lacks

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def _all_but_speculation(unsupported: Any, config: Any) -> list[str]:
    return [each for each in unsupported(config) if each != "speculative decoding"]


def has_other_method(config: Any) -> bool:
    """Whether one of vLLM's own quantization methods serves the model."""
    return bool(config.model_config and config.model_config.quantization not in (None, "brevitas"))


class ReferencePlatform(CpuPlatform):
    # As an out-of-tree platform, vLLM's layers take their plain torch path.
    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"
    # vLLM's Ray executor needs an accelerator for each rank. Ray takes `--num-gpus` on trust.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing, because the CUDA wheel has no CPU kernels."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Only the compiler needs attention to be an operator, and a direct call is quicker."""
        from vllm.config import CompilationMode, get_current_vllm_config

        return get_current_vllm_config().compilation_config.mode != CompilationMode.NONE

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.communicator.ReferenceCommunicator"

    @classmethod
    def _preferred_block_size_for_backends(
        cls, backend_classes: Any, default_block_size: int, vllm_config: "VllmConfig"
    ) -> int:
        """As on a GPU, so that even a short request has several blocks. A CPU would get 128."""
        return super()._preferred_block_size_for_backends(backend_classes, 16, vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_sparse:
            raise lacks(["sparse attention"])
        if attn_selector_config.use_mla:
            require(Feature.REFERENCE_MLA)
            return f"{__package__}.latent_attention.ReferenceMLABackend"
        return f"{__package__}.attention.ReferenceBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        require(Feature.REFERENCE_LORA)
        require(Feature.EXPERT_LORA)  # It has the contract for the tokens' slots.
        return f"{__package__}.lora.ReferencePunicaWrapper"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # vLLM is still being imported when it loads this module.
        from vllm.config import CompilationMode, CUDAGraphMode

        if has_other_method(vllm_config) and not is_among(METHODS_RELEASES):
            raise lacks(
                [f"kernels for other quantization methods, unless vLLM is {METHODS_RELEASES}"]
            )
        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            set_attributes(parallel, worker_cls=f"{__package__}.worker.ReferenceWorker")
        set_attributes(scheduler := vllm_config.scheduler_config, async_scheduling=False)
        # As on a GPU, an image whose tokens attend to each other is computed in one step.
        if (model := vllm_config.model_config) and model.is_mm_prefix_lm:
            set_attributes(scheduler, disable_chunked_mm_input=model.is_multimodal_model)
        if vllm_config.speculative_config:
            UNSUPPORTED_ON_CPU.wrap(_all_but_speculation)
        set_attributes(vllm_config.kernel_config, enable_jit_warmup=False)
        set_attributes(
            compilation,
            cudagraph_mode=CUDAGraphMode.NONE,
            cudagraph_capture_sizes=[],
            ir_enable_torch_wrap=False,
        )
        # The default mode needs a C++ compiler and takes a minute. Any other mode is the user's
        # choice, so keep it.
        if compilation.mode == CompilationMode.VLLM_COMPILE:
            set_attributes(compilation, mode=CompilationMode.NONE)
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        # With the default, a bf16 model that speculates would go around our gated delta scan.
        os.environ["VLLM_GDN_DECODE_KERNEL"] = "triton"
