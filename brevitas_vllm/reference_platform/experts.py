"""Unquantized MoE experts and top-k routing, in plain torch."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)


class ReferenceExperts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return False

    def apply(  # type: ignore[override]
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        gated_silu = layer.activation.value == "silu" and layer.swiglu_limit is None
        if not gated_silu or self.moe.has_bias or layer.apply_router_weight_on_input:
            raise NotImplementedError(
                "The reference platform has only gated SiLU experts without biases."
            )
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            if (own := layer.expert_map_manager.map_global_to_local(expert)) >= 0:
                tokens, slots = torch.where(topk_ids == expert)
                gate, up = linear(x[tokens], layer.w13_weight[own]).chunk(2, dim=1)
                output = linear(silu(gate) * up, layer.w2_weight[own])
                total[tokens] += output * topk_weights[tokens, slots, None]
        return total.to(x.dtype)


def topk_softmax(
    weights: Tensor,
    experts: Tensor,
    _: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    is_padding: Tensor | None,
) -> None:
    scores = logits.float().softmax(dim=-1)
    chosen = (scores if bias is None else scores + bias).topk(experts.shape[1]).indices
    own = scores.gather(1, chosen)
    weights.copy_(own / own.sum(dim=1, keepdim=True) if renormalize else own)
    experts.copy_(chosen)


@cache
def install() -> None:
    UnquantizedFusedMoEMethod.register_oot(ReferenceExperts)
    vars(torch.ops._moe_C).update(topk_softmax=topk_softmax)
