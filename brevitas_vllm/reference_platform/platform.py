"""What vLLM may assume about the reference platform."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class ReferencePlatform(CpuPlatform):
    # As an out-of-tree platform, vLLM's layers take their plain torch path.
    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing, because the CUDA wheel has no CPU kernels."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_mla:
            return f"{__package__}.latent_attention.ReferenceMLABackend"
        return f"{__package__}.attention.ReferenceBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # vLLM is still being imported when it loads this module.
        from vllm.config import CompilationMode, CUDAGraphMode

        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.ReferenceWorker"
        vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.model_config and vllm_config.model_config.use_mla:
            # Attending to an earlier chunk of a prompt needs an operator that only a GPU has.
            scheduler, longest = (
                vllm_config.scheduler_config,
                vllm_config.model_config.max_model_len,
            )
            scheduler.enable_chunked_prefill = vllm_config.cache_config.enable_prefix_caching = (
                False
            )
            scheduler.max_num_batched_tokens = max(scheduler.max_num_batched_tokens, longest)
        vllm_config.kernel_config.enable_jit_warmup = False
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.cudagraph_capture_sizes = []
        compilation.ir_enable_torch_wrap = False
        # The default mode needs a C++ compiler and takes a minute. Any other mode is the user's
        # choice, so keep it.
        if compilation.mode == CompilationMode.VLLM_COMPILE:
            compilation.mode = CompilationMode.NONE
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
