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
from ...vllm_utils.observing import observe
from .base import RankRecorder, wrap_method


def attach(recorder: RankRecorder) -> None:
    def report(runner: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
        # transformers has this factor in the weights, but vLLM may apply it to the sum instead.
        call = RouterCall(x, topk_ids, topk_weights * runner.routed_scaling_factor)
        recorder.add(router_site(block_of(runner.layer_name)), call)

    def forward_modular(runner: Any, forward: Callable[..., Tensor], **kwargs: Any) -> Tensor:
        observe(partial(report, runner), kwargs["x"], kwargs["topk_ids"], kwargs["topk_weights"])
        return forward(**kwargs)

    for module in recorder.model.modules():
        if isinstance(module, MoERunner):
            wrap_method(module.routed_experts, "forward_modular", partial(forward_modular, module))
