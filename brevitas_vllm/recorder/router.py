"""Records the experts that each token chose, as vLLM hands them to a block's experts.

This covers float experts too, because rounding can flip their routing just as well.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ..lockstep.sites.router import RouterCall, router_site
from ..models.names import block_of
from ..vllm_compat import Feature, require
from ..vllm_utils.observing import observe
from .base import RankRecorder, wrap_method


def unpadded(x: Tensor, runner: Any) -> Tensor:
    """For some kernels, such as Marlin's for MXFP4, vLLM pads the experts' hidden size."""
    return x[:, : runner.moe_config.hidden_dim_unpadded]


def _watch(runner: Any, recorder: RankRecorder) -> None:
    logits: list[Tensor] = []

    def report(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
        # transformers has this factor in the weights, but vLLM may apply it to the sum instead.
        weights = topk_weights * runner.routed_scaling_factor
        call = RouterCall(x, topk_ids, weights, logits.pop() if logits else None)
        recorder.topk_ids = topk_ids
        recorder.add(router_site(block_of(runner.layer_name)), call)

    def select_experts(select: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        observe(logits.append, kwargs["router_logits"] if "router_logits" in kwargs else args[1])
        return select(*args, **kwargs)

    def forward_modular(forward: Callable[..., Tensor], **kwargs: Any) -> Tensor:
        observe(report, unpadded(kwargs["x"], runner), kwargs["topk_ids"], kwargs["topk_weights"])
        return forward(**kwargs)

    wrap_method(runner.router, "select_experts", select_experts)
    wrap_method(runner.routed_experts, "forward_modular", forward_modular)


def attach(recorder: RankRecorder) -> None:
    for module in recorder.model.modules():
        if isinstance(module, MoERunner):
            require(Feature.RECORDING_EXPERTS)
            _watch(module, recorder)
