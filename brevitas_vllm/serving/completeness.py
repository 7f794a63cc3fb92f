"""Refuses a load that leaves a parameter unfilled, or a quantized layer unserved.

vLLM turns its own check off for quantized models, and shows a quantization method only single
layers. So its default loader is wrapped; other models pass straight through.
"""

from functools import wraps

import torch
from torch import nn
from vllm.config import LoadConfig, ModelConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader, get_model_loader

from ..errors import RefusedError
from ..format.schema import DAMAGED, METHOD, parse_manifest


def _refuse_unclaimed(model: nn.Module, model_config: ModelConfig) -> None:
    from .method import served_layers

    claimed = {name for layer in served_layers(model) for name in layer.quant_method.names}
    if (pipeline := get_pp_group()).world_size > 1:
        stages: list[set[str]] = [set()] * pipeline.world_size
        torch.distributed.all_gather_object(stages, claimed, group=pipeline.cpu_group)
        claimed = claimed.union(*stages)
    manifest = parse_manifest(model_config.hf_config.quantization_config)
    if unclaimed := [name for name in manifest.layers if name not in claimed]:
        raise RefusedError(
            f"{unclaimed[0]} is quantized, but vLLM's {type(model).__name__} offers no such "
            f"layer to the plugin ({len(unclaimed)} in all). Leave it in float and export again."
        )


def check_loader(load_config: LoadConfig) -> bool:
    """Refuse a loader that the guard cannot see. Returns whether the weights are mere dummies."""
    loader = get_model_loader(load_config)
    if not isinstance(loader, DefaultModelLoader | DummyModelLoader):
        raise RefusedError(
            f"The load format {load_config.load_format!r} would not notice a missing tensor in a "
            "Brevitas checkpoint. Use the default one."
        )
    return isinstance(loader, DummyModelLoader)


def guard_default_loader() -> None:
    load_weights = DefaultModelLoader.load_weights

    @wraps(load_weights)
    def guarded(self: DefaultModelLoader, model: nn.Module, model_config: ModelConfig) -> None:
        if model_config.quantization != METHOD:
            load_weights(self, model, model_config)
            return
        _refuse_unclaimed(model, model_config)
        self.enable_weights_track = True
        try:
            load_weights(self, model, model_config)
        except RefusedError:
            raise
        except ValueError as error:
            # vLLM's word for a tensor that is missing, or that has no place.
            raise RefusedError(f"{error}. {DAMAGED}") from error

    DefaultModelLoader.load_weights = guarded  # type: ignore[method-assign]
