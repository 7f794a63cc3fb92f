"""Records this rank's part of the weighted sum of a block's routed experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ..lockstep.sites.experts import ExpertsCall, experts_site
from ..models.names import block_of
from ..vllm_compat.contracts.engines import OUTPUT_IS_REDUCED
from ..vllm_utils.observing import observe
from .base import RankRecorder, wrap_method
from .router import unpadded


def _returns_partial_sums(runner: Any) -> bool:
    """Otherwise the ranks exchange tokens inside the kernel, and their outputs do not add up."""
    return not (OUTPUT_IS_REDUCED.get(runner) or runner.moe_config.is_sequence_parallel)


def _held_experts(layer: Any) -> tuple[int, ...]:
    experts = range(layer.global_num_experts)
    return tuple(at for at in experts if layer.expert_map_manager.map_global_to_local(at) >= 0)


def attach(recorder: RankRecorder) -> None:
    held: dict[Any, tuple[int, ...]] = {}

    def report(runner: Any, output: Tensor) -> None:
        site = experts_site(block_of(runner.layer_name))
        is_whole = recorder.sampling and site in recorder.sampling.whole_calls
        call = ExpertsCall(output, runner.routed_scaling_factor, held[runner])
        recorder.add(site, call, None if is_whole else recorder.sample(len(output)))

    def forward_modular(runner: Any, forward: Callable[..., Any], **kwargs: Any) -> Any:
        output = forward(**kwargs)
        # Some kernels return their output before they have weighted and added it up.
        if isinstance(output, Tensor) and output.shape[:-1] == kwargs["x"].shape[:-1]:
            observe(partial(report, runner), unpadded(output, runner))
        return output

    for module in recorder.model.modules():
        if isinstance(module, MoERunner) and _returns_partial_sums(module):
            held[module] = _held_experts(module.routed_experts)
            wrap_method(module.routed_experts, "forward_modular", partial(forward_modular, module))
