"""Unquantized MoE experts and top-k routing, in plain torch.

Routing by groups, and a model's own routing function, are torch code in vLLM already.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu
from vllm.config import get_current_vllm_config
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from ..kernels.cpu.floats import choose_float_linear
from ..vllm_compat.contracts.reference_platform import CHECK_MOE_CONFIG, TOPK_SIGMOID, TOPK_SOFTMAX
from ..vllm_compat.operators import implement
from .gaps import lacks


def _clamped(layer: Any, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    limit = layer.swiglu_limit or torch.inf
    return gate.clamp(max=limit), up.clamp(-limit, limit)


def _gated(layer: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    gate, up = _clamped(layer, *x.chunk(2, dim=1))
    return function(gate) * up


def _scaled_gate(gate: Tensor, up: Tensor, alpha: float, beta: float) -> Tensor:
    return gate * (alpha * gate).sigmoid() * (up + beta)


# By vLLM's names. These are kept apart from the plugin's, so that a float control checks nothing
# of the plugin.
ACTIVATIONS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "silu": partial(_gated, function=silu),
    "gelu": partial(_gated, function=gelu),
    "gelu_tanh": partial(_gated, function=partial(gelu, approximate="tanh")),
    "relu2_no_mul": lambda _, x: x.relu().square(),
    "swigluoai": lambda _, x: _scaled_gate(
        x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7), 1.702, 1
    ),
    "swigluoai_uninterleave": lambda layer, x: _scaled_gate(
        *_clamped(layer, *x.chunk(2, dim=1)), layer.swiglu_alpha or 1.0, layer.swiglu_beta or 0.0
    ),
}


class ReferenceExperts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return False

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.activation.value not in ACTIVATIONS:
            raise lacks([f"float experts with the activation {layer.activation.value}"])
        lora = get_current_vllm_config().lora_config
        if lora and is_in_target_modules(layer.layer_name, lora.target_modules):
            raise lacks(["LoRA on float experts"])
        self._linear = choose_float_linear()
        super().process_weights_after_loading(layer)

    def _expert(self, layer: Any, index: int, x: Tensor) -> Tensor:
        biases = (layer.w13_bias[index], layer.w2_bias[index]) if self.moe.has_bias else (None,) * 2
        hidden = self._linear(x, layer.w13_weight[index], biases[0])
        activated = ACTIVATIONS[layer.activation.value](layer, hidden)
        return self._linear(activated, layer.w2_weight[index], biases[1])

    def apply(  # type: ignore[override]
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            if (own := layer.expert_map_manager.map_global_to_local(expert)) >= 0:
                tokens, slots = torch.where(topk_ids == expert)
                weights = topk_weights[tokens, slots, None]
                if layer.apply_router_weight_on_input:
                    total[tokens] += self._expert(layer, own, (x[tokens] * weights).to(x.dtype))
                else:
                    total[tokens] += self._expert(layer, own, x[tokens]) * weights
        return total.to(x.dtype)


def _choose(
    weights: Tensor, experts: Tensor, scores: Tensor, renormalize: bool, bias: Tensor | None
) -> None:
    """The bias moves the choice, but not the weights."""
    chosen = (scores if bias is None else scores + bias).topk(experts.shape[1]).indices
    own = scores.gather(1, chosen)
    weights.copy_(own / own.sum(dim=1, keepdim=True) if renormalize else own)
    experts.copy_(chosen)


def topk_softmax(
    weights: Tensor,
    experts: Tensor,
    _: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    is_padding: Tensor | None,
) -> None:
    _choose(weights, experts, logits.float().softmax(dim=-1), renormalize, bias)


def topk_sigmoid(
    weights: Tensor,
    experts: Tensor,
    _: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    routed_scaling_factor: float,
    is_padding: Tensor | None,
) -> None:
    _choose(weights, experts, logits.float().sigmoid(), renormalize, bias)
    weights *= routed_scaling_factor


def _allow_experts_without_a_gate(check: Callable[[Any], None], config: Any) -> None:
    """That check is the last of vLLM's, so all others have passed."""
    try:
        check(config)
    except NotImplementedError as error:
        if not str(error).startswith("is_act_and_mul=False"):
            raise


@cache
def install() -> None:
    CHECK_MOE_CONFIG.wrap(_allow_experts_without_a_gate)
    UnquantizedFusedMoEMethod.register_oot(ReferenceExperts)
    implement(TOPK_SOFTMAX, topk_softmax, "_moe_C")
    implement(TOPK_SIGMOID, topk_sigmoid, "_moe_C")
