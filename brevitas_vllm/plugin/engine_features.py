"""Features of vLLM that assume ordinary weights or layers. Each is refused or turned off."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts

from ..refusals import REFUSALS
from .method import served_layers


def refuse_offloading(vllm_config: Any) -> None:
    """vLLM offloads parameters only, and would silently leave our weights on the device."""
    offload = vllm_config.offload_config
    if offload.uva.cpu_offload_gb:
        raise REFUSALS["engine-offload"].error("--cpu-offload-gb")
    if offload.prefetch.offload_group_size:
        raise REFUSALS["engine-offload"].error("--offload-group-size")


def refuse_deep_sleep(level: int) -> None:
    """For the loader's `on_sleep`, which vLLM calls before it discards anything."""
    if level == 2:
        raise REFUSALS["deep-sleep"].error("Sleep level 2")


def keep_collectives_on_one_stream(model: nn.Module) -> None:
    """vLLM may run shared experts on a second stream. Collectives on two streams can deadlock."""
    for module in model.modules():
        if isinstance(module, SharedExperts) and any(
            layer.quant_method.runs_a_collective for layer in served_layers(module)
        ):
            module._stream = None
