"""Records the experts that each token chose, as vLLM hands them to a block's experts.

This covers float experts too, because rounding can flip their routing just as well.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ...lockstep.sites.router import RouterCall, router_site
from ...models.names import block_of
from ...vllm_utils.tracing import snapshot
from .base import RankRecorder, wrap_method


def attach(recorder: RankRecorder) -> None:
    def forward_modular(runner: Any, forward: Callable[..., Tensor], **kwargs: Any) -> Tensor:
        # transformers has this factor in the weights, but vLLM may apply it to the sum instead.
        weights = snapshot(kwargs["topk_weights"]) * runner.routed_scaling_factor
        call = RouterCall(snapshot(kwargs["x"]), snapshot(kwargs["topk_ids"]), weights)
        recorder.add(router_site(block_of(runner.layer_name)), call)
        return forward(**kwargs)

    for module in recorder.model.modules():
        if isinstance(module, MoERunner):
            wrap_method(module.routed_experts, "forward_modular", partial(forward_modular, module))
