"""vLLM's CPU worker, without the operators that only a CPU build has."""

from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from vllm.config import CompilationMode
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from ..kernels.cpu.panels import loops
from ..numerics.invariance import wants_invariance
from ..utils.patching import set_attributes
from ..vllm_compat import Feature, needs, obstacle, require
from ..vllm_compat.contracts.reference_platform import DISCARDABLE, DUMMY_RUN, INVARIANT_OPERATORS
from . import DEFAULT_CACHE_BYTES, recurrent, runner_ops
from .gaps import lacks, naming_missing_kernels
from .invariance import BatchInvariantMode
from .platform import has_other_method

# If vLLM has broken one of these modules, only the models that need it are refused.
_PARTS = {
    Feature.REFERENCE_EXPERTS: "experts",
    Feature.REFERENCE_MLA: "latent_attention",
    Feature.REFERENCE_RECURRENT: "recurrent",
}


class ReferenceWorker(CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        require(Feature.REFERENCE_PLATFORM)
        if vllm_config.model_config.is_moe:
            require(Feature.REFERENCE_EXPERTS)
        # vLLM's CPU worker would need a NUMA node for each replica under data parallelism.
        set_attributes(vllm_config.parallel_config, assigned_physical_gpu_ids=None)
        runner_ops.install()
        for feature, module in _PARTS.items():
            if not obstacle(feature):
                import_module(f".{module}", __package__).install()
        if has_other_method(vllm_config):
            with needs(Feature.REFERENCE_METHODS):
                from .methods import experts, linear

            linear.install()
            experts.install()
        super().__init__(vllm_config, *args, **kwargs)
        # No model needs the loops, so none is refused if vLLM has broken them.
        if not obstacle(Feature.CPU_LOOPS):
            from .loops import install_loops

            install_loops()
        if self.compilation_config.mode == CompilationMode.NONE:
            # vLLM wraps some small functions in torch.compile whatever the mode, so turn that off.
            torch.compiler.set_stance("force_eager")

    def init_device(self) -> None:
        # The CPU worker disables `torch.set_num_threads`, and vLLM's own calls to it then warn.
        set_num_threads = torch.set_num_threads
        with INVARIANT_OPERATORS.replaced(lambda: None):
            super().init_device()  # type: ignore[no-untyped-call]
        torch.set_num_threads = set_num_threads
        # vLLM's own methods get their experts' buffers from this, which only a GPU's worker makes.
        init_workspace_manager(torch.device("cpu"))
        if self.speculative_config:
            with needs(Feature.REFERENCE_DRAFTS):
                from .draft_models import DraftModelRunner
                from .speculation import NgramRunner

            runner = NgramRunner if self.speculative_config.method == "ngram" else DraftModelRunner
            self.model_runner: Any = runner(self.vllm_config, torch.device("cpu"))

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        threads = torch.get_num_threads()
        with naming_missing_kernels():
            super().load_model(*args, **kwargs)
        # vLLM leaves a worker one thread once it has loaded, since it expects a GPU to compute.
        torch.set_num_threads(threads)
        if missing := recurrent.lacking_layers(self.get_model()):
            raise lacks(missing)
        if wants_invariance() and (missing := self._not_invariant()):
            raise lacks(f"batch invariance {each}" for each in missing)
        recurrent.use_recurrent_backend(self.get_model())

    def _not_invariant(self) -> set[str]:
        has = {
            "in a compiled model": self.compilation_config.mode != CompilationMode.NONE,
            "in MLA": self.model_config.use_mla,
            "in recurrent layers": recurrent.recurrent_layers(self.get_model()),
        }
        return {name for name, is_there in has.items() if is_there}

    def execute_model(self, scheduler_output: Any) -> Any:
        with BatchInvariantMode() if wants_invariance() else nullcontext():
            return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        with BatchInvariantMode() if wants_invariance() else nullcontext():
            return super().sample_tokens(grammar_output)

    def compile_or_warm_up_model(self) -> Any:
        """One step shows whether the model needs a kernel that we lack, before any request."""
        if self.model_config.dtype is torch.bfloat16:
            # That step skips attention, and no request should wait for its loop to compile.
            loops().decode_attention_loop()
        with naming_missing_kernels():
            # A graph that is compiled for one token would take that size for a constant.
            DUMMY_RUN.get(self.model_runner)(min(2, self.scheduler_config.max_num_batched_tokens))
        return super().compile_or_warm_up_model()

    def sleep(self, level: int = 1) -> None:
        """Simulated: nothing is freed, but whatever a GPU's worker would discard is overwritten."""
        model = self.get_model()
        discarded = DISCARDABLE.get(self)(model) if level == 2 else set()
        weights = (
            x.data for x in model.parameters() if x.untyped_storage().data_ptr() in discarded
        )
        for tensor in weights:
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
        for cache in self.model_runner.kv_caches:
            cache.zero_()

    def wake_up(self, tags: list[str] | None = None) -> None:
        """There is nothing to bring back, since `sleep` has freed nothing."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def _should_warm_up_model(self) -> bool:
        return False

    def determine_available_memory(self) -> int:
        """The KV cache's size: room for at least one request of full length.

        vLLM's default would take most of the machine's memory.
        """
        model, parallel = self.model_config, self.parallel_config
        heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
        assert isinstance(model.dtype, torch.dtype)
        token_bytes = 2 * heads * model.get_head_size() * model.dtype.itemsize
        # One block for rounding up, and one that vLLM keeps for itself.
        tokens = model.max_model_len + 2 * self.cache_config.block_size
        default = max(DEFAULT_CACHE_BYTES, tokens * token_bytes)
        return self.cache_config.kv_cache_memory_bytes or default
