"""Refuses an adapter that vLLM would load without a word, and then serve in part or not at all.

vLLM checks only the last word of each module's name, since a pipeline stage does not know the other
stages' layers. Here the stages exchange their names once, as the engine starts. Each rank then
judges an adapter alone, because stages load one at different times.
"""

from dataclasses import dataclass
from typing import Any

from vllm.distributed import get_pp_group
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.model_executor.layers.attention.mla_attention import MLAAttention

from ...refusals import REFUSALS
from ...vllm_compat.contracts.lora import WEIGHTS_FOR_LAYER
from ..ranks import of_each_rank


@dataclass(frozen=True)
class Target:
    """One of vLLM's LoRA layers."""

    parts: tuple[str, ...]  # the layers that vLLM has fused into it, if any
    is_experts: bool
    holds_fused_experts: bool
    expands_latents: bool


def targets_of_all_stages(manager: Any) -> dict[str, Target]:
    expanding = {x.kv_b_proj for x in manager.model.modules() if isinstance(x, MLAAttention)}
    own = {
        name: Target(
            tuple(manager.packed_modules.get(name, ())),
            isinstance(wrapper, FusedMoEWithLoRA),
            isinstance(wrapper, FusedMoE3DWithLoRA),
            not expanding.isdisjoint(wrapper.modules()),
        )
        for name, wrapper in manager.modules.items()
    }
    return {name: x for stage in of_each_rank(own, get_pp_group()) for name, x in stage.items()}


def _follow_renamed_blocks(targets: dict[str, Target], adapter: Any) -> None:
    """transformers and peft now say `mlp` for some types' `block_sparse_moe`, such as Mixtral's.

    vLLM would accept an adapter with those names, and silently leave its experts out.
    """
    for name in list(adapter.loras):
        older = name.replace(".mlp.", ".block_sparse_moe.")
        if older.removesuffix(".base_layer") in targets:
            adapter.loras[older] = adapter.loras.pop(name)


def _taken(manager: Any, name: str, target: Target, adapter: Any) -> list[Any]:
    """The adapter's weights that vLLM puts into this layer. It has several spellings for a name."""

    def found(*names: str) -> list[Any]:
        return [x for each in names if (x := WEIGHTS_FOR_LAYER.get(manager)(adapter, each))]

    # vLLM packs the parts under the fused layer's name, in place of whatever was there.
    if parts := found(*target.parts):
        return parts
    if not target.is_experts:
        return found(name)
    # peft saves the fused gate and up as the `base_layer` of down, and vLLM needs both.
    pair = found(name, f"{name}.base_layer")
    is_declared = manager.lora_config.enable_mixed_moe_lora_format and adapter.is_3d_lora_weight
    return pair if len(pair) == 2 and (target.holds_fused_experts or is_declared) else []


def check_adapter(manager: Any, targets: dict[str, Target], adapter: Any, where: str) -> None:
    """It also gives the adapter's modules the names that vLLM has for them."""
    _follow_renamed_blocks(targets, adapter)
    taken = set()
    for name, target in targets.items():
        weights = _taken(manager, name, target, adapter)
        # MLA's back end keeps the layer from before it was wrapped, and calls that in prefill.
        if weights and target.expands_latents:
            raise REFUSALS["lora-on-latents"].error(name)
        taken |= set(map(id, weights))
    if ignored := sorted(name for name, x in adapter.loras.items() if id(x) not in taken):
        counts = {"ignored": len(ignored), "total": len(adapter.loras)}
        raise REFUSALS["adapter-ignored"].error(where, name=ignored[0], **counts)
