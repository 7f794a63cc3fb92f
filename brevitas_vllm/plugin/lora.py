"""Lets vLLM's LoRA manager wrap our layers.

Its layers then add each adapter to what our methods return, so an adapter sees the layer's input
before any transform or quantizer. The manager's `_create_lora_modules` is wrapped for this, only in
a worker that builds a Brevitas model with LoRA on. Any other model passes straight through.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl

from ..refusals import REFUSALS
from ..utils.patching import replaced_attributes
from .adapter_checks import check_adapter, targets_of_all_stages
from .expert_adapters import ExpertAdapters
from .experts import BrevitasExpertsMethod
from .method import served_layers, with_weight_parameters

# In this model's fused adapters, the outputs of gate and up alternate.
_INTERLEAVED = "GptOssForCausalLM"


def _stand_in_kernel(layer: Any) -> SimpleNamespace:
    """vLLM wraps only experts that have one of its modular kernels. This one is never run."""
    return SimpleNamespace(
        impl=object.__new__(FusedMoEKernelModularImpl),
        fused_experts=LoRAExpertsMixin(),
        prepare_finalize=None,
        moe_config=layer.moe_config,
        is_monolithic=False,
        supports_lora=lambda: True,
    )


@contextmanager
def _like_float_layers(manager: Any) -> Iterator[None]:
    """vLLM reads a layer's device and dtype from its `weight`, so each gets an empty one."""
    with ExitStack() as undo:
        with manager.device:
            undo.enter_context(with_weight_parameters(manager.model))
        for layer in list(served_layers(manager.model)):
            if isinstance(method := layer.quant_method, BrevitasExpertsMethod):
                undo.enter_context(replaced_attributes(method, moe_kernel=_stand_in_kernel(layer)))
                undo.enter_context(replaced_attributes(layer, _replace_quant_method=lambda _: None))
        yield


def _adapt_experts(wrapper: Any) -> None:
    layer = wrapper.base_layer.routed_experts
    options = {
        "--fully-sharded-loras": wrapper.fully_sharded and wrapper.tp_size > 1,
        "--enable-moe-shared-loras": wrapper.enable_moe_shared_loras,
        # The experts then get other ranks' tokens too, whose adapters this rank does not know.
        "data parallelism": layer.moe_config.dp_size > 1,
    }
    for option in filter(options.get, options):
        raise REFUSALS["lora-experts-option"].error(layer.layer_name, option=option)
    lora_a, lora_b = wrapper.w13_lora_a_stacked, wrapper.w13_lora_b_stacked
    if isinstance(wrapper, FusedMoE3DWithLoRA) and wrapper._base_model == _INTERLEAVED:
        lora_a, lora_b = lora_a * 2, (lora_b[0][:, :, ::2], lora_b[0][:, :, 1::2])
    slots = wrapper.punica_wrapper._token_lora_indices
    layer.brevitas.adapters["gate_up"] = ExpertAdapters(lora_a, lora_b, slots)
    layer.brevitas.adapters["down"] = ExpertAdapters(
        wrapper.w2_lora_a_stacked, wrapper.w2_lora_b_stacked, slots
    )


def _flatten_ids(wrapper: Any) -> None:
    """On the Transformers backend, ids are [1, tokens], and vLLM's layer counts one token.

    It would then look up every token in the adapter of the batch's first.
    """
    forward = wrapper.forward
    wrapper.forward = lambda ids: forward(ids.flatten()).view(*ids.shape, -1)


def _check_adapters_as_they_load() -> None:
    """This comes before vLLM evicts or replaces an adapter to make room for the new one."""
    unwrapped: Any = WorkerLoRAManager._load_adapter

    @wraps(unwrapped)
    def load_adapter(self: WorkerLoRAManager, lora_request: Any) -> Any:
        adapter, manager = unwrapped(self, lora_request), self._adapter_manager
        if (targets := vars(manager).get("brevitas_targets")) is not None:
            check_adapter(manager, targets, adapter, lora_request.lora_path)
        return adapter

    WorkerLoRAManager._load_adapter = load_adapter  # type: ignore[method-assign]


@cache
def wrap_lora_manager() -> None:
    _check_adapters_as_they_load()
    unwrapped: Any = LoRAModelManager._create_lora_modules

    @wraps(unwrapped)
    def create_lora_modules(self: LoRAModelManager) -> None:
        if not vars(self.model).get("is_brevitas"):
            unwrapped(self)
            return
        # The Transformers backend lists no layer that is fused on disk, as Phi-3's is. vLLM would
        # then silently leave that layer's adapter out.
        self.packed_modules_mapping.setdefault("qkv_proj", ["qkv_proj"])
        with _like_float_layers(self):
            unwrapped(self)
        vars(self)["brevitas_targets"] = targets_of_all_stages(self)
        for wrapper in self.modules.values():
            if isinstance(wrapper, VocabParallelEmbeddingWithLoRA):
                _flatten_ids(wrapper)
            elif isinstance(wrapper, FusedMoEWithLoRA) and isinstance(
                wrapper.quant_method, BrevitasExpertsMethod
            ):
                _adapt_experts(wrapper)

    LoRAModelManager._create_lora_modules = create_lora_modules  # type: ignore[method-assign]
