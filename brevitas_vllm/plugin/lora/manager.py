"""Lets vLLM's LoRA manager wrap our layers.

Its layers then add each adapter to what our methods return, so an adapter sees the layer's input
before any transform or quantizer. The manager's `_create_lora_modules` is wrapped for this, only in
a worker that builds a Brevitas model with LoRA on. Any other model passes straight through.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA, VocabParallelEmbeddingWithLoRA
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ...refusals import REFUSALS
from ...utils.patching import replaced_attributes, set_attributes
from ...vllm_compat import Feature, require
from ...vllm_compat.contracts.lora import (
    ADAPTER_MANAGER,
    BASE_MODEL,
    CREATE_LORA_MODULES,
    LOAD_ADAPTER,
    REPLACE_QUANT_METHOD,
    TOKEN_SLOTS,
)
from ..forward.expert_adapters import ExpertAdapters
from ..method import BrevitasMethod, served_layers, with_weight_parameters
from .adapter_checks import check_adapter, targets_of_all_stages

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
            if isinstance(layer, RoutedExperts):
                require(Feature.EXPERT_LORA)
                method = layer.quant_method
                undo.enter_context(replaced_attributes(method, moe_kernel=_stand_in_kernel(layer)))
                undo.enter_context(REPLACE_QUANT_METHOD.replaced(lambda _: None, layer))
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
    if isinstance(wrapper, FusedMoE3DWithLoRA) and BASE_MODEL.get(wrapper) == _INTERLEAVED:
        lora_a, lora_b = lora_a * 2, (lora_b[0][:, :, ::2], lora_b[0][:, :, 1::2])
    slots = TOKEN_SLOTS.get(wrapper.punica_wrapper)
    layer.brevitas.adapters["gate_up"] = ExpertAdapters(lora_a, lora_b, slots)
    layer.brevitas.adapters["down"] = ExpertAdapters(
        wrapper.w2_lora_a_stacked, wrapper.w2_lora_b_stacked, slots
    )


def _flatten_ids(wrapper: Any) -> None:
    """On the Transformers backend, ids are [1, tokens], and before 0.36 vLLM counts one token.

    It would then look up every token in the adapter of the batch's first.
    """
    forward = wrapper.forward
    set_attributes(wrapper, forward=lambda ids: forward(ids.flatten()).view(*ids.shape, -1))


def _load_adapter(load: Any, worker_manager: Any, lora_request: Any) -> Any:
    adapter, manager = load(worker_manager, lora_request), ADAPTER_MANAGER.get(worker_manager)
    if (targets := vars(manager).get("brevitas_targets")) is not None:
        check_adapter(manager, targets, adapter, lora_request.lora_path)
    return adapter


def _create_lora_modules(create: Any, manager: Any) -> None:
    if not vars(manager.model).get("is_brevitas"):
        create(manager)
        return
    # The Transformers backend lists no layer that is fused on disk, as Phi-3's is. vLLM would
    # then silently leave that layer's adapter out.
    manager.packed_modules_mapping.setdefault("qkv_proj", ["qkv_proj"])
    with _like_float_layers(manager):
        create(manager)
    manager.brevitas_targets = targets_of_all_stages(manager)
    for wrapper in manager.modules.values():
        if isinstance(wrapper, VocabParallelEmbeddingWithLoRA):
            _flatten_ids(wrapper)
        elif isinstance(wrapper, FusedMoEWithLoRA) and isinstance(
            wrapper.quant_method, BrevitasMethod
        ):
            _adapt_experts(wrapper)


def wrap_lora_manager() -> None:
    LOAD_ADAPTER.wrap(_load_adapter)
    CREATE_LORA_MODULES.wrap(_create_lora_modules)
