"""Every quantized layer of a checkpoint must be claimed by a layer of the engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import StageMissingLayer

from ..checkpoint.schema import mla_refusal
from ..errors import RefusedError
from ..models.names import in_tower
from .config import BrevitasConfig
from .method import BrevitasMethod, served_layers

# By exact class, since a subclass may read its weight itself.
_ARGUMENTS: dict[type, Callable[[Any], dict[str, Any]]] = {
    ReplicatedLinear: lambda old: {
        "input_size": old.input_size,
        "output_size": old.output_size,
        "bias": old.has_bias,
        "skip_bias_add": old.skip_bias_add,
        "return_bias": old.return_bias,
    },
    VocabParallelEmbedding: lambda old: {
        "num_embeddings": old.num_embeddings,
        "embedding_dim": old.embedding_dim,
    },
    ParallelLMHead: lambda old: {
        "num_embeddings": old.num_embeddings,
        "embedding_dim": old.embedding_dim,
        "bias": old.bias is not None,
    },
}
# Backends that take the weight of `kv_b_proj` as a float tensor, or quantize it their own way.
_OWN_MLA = (
    "is_amx_bmm_enabled",
    "is_aiter_triton_fp8_bmm_enabled",
    "is_aiter_triton_fp4_bmm_enabled",
)


def adopt_unoffered(model: nn.Module, config: BrevitasConfig) -> None:
    """Build again, with our method, the quantized layers that vLLM built without asking for it."""
    modules: list[tuple[str, Any]] = list(model.named_modules(remove_duplicate=False))
    rebuilt = {}
    for path, old in modules:
        arguments = _ARGUMENTS.get(type(old))
        if arguments and config.members(path) and not isinstance(old.quant_method, BrevitasMethod):
            common = {"params_dtype": old.params_dtype, "quant_config": config, "prefix": path}
            with old.weight.device:
                rebuilt[old] = type(old)(**arguments(old), **common)
    for path, old in modules:
        if old in rebuilt:
            model.set_submodule(path, rebuilt[old])


def refuse_unclaimed(model: nn.Module, config: BrevitasConfig) -> None:
    claimed = {name for layer in served_layers(model) for name in layer.quant_method.names}
    if any(isinstance(module, StageMissingLayer) for module in model.modules()):
        claimed |= set(filter(in_tower, config.manifest.layers))  # the user asked for text alone
    if (pipeline := get_pp_group()).world_size > 1:
        stages: list[set[str]] = [set()] * pipeline.world_size
        torch.distributed.all_gather_object(stages, claimed, group=pipeline.cpu_group)
        claimed = claimed.union(*stages)
    if unclaimed := [name for name in config.manifest.layers if name not in claimed]:
        raise RefusedError(
            f"{unclaimed[0]} is quantized, but vLLM's {type(model).__name__} offers no such "
            f"layer to the plugin ({len(unclaimed)} in all). Leave it in float and export again."
        )


def refuse_inexact_mla(model: nn.Module, config: BrevitasConfig) -> None:
    for attention in model.modules():
        if not isinstance(attention, MLAAttention):
            continue
        for name in getattr(attention.kv_b_proj.quant_method, "names", ()):
            if refusal := mla_refusal(config.manifest.layer(name)):
                raise RefusedError(refusal)
            if any(getattr(attention, flag, False) for flag in _OWN_MLA):
                raise RefusedError(
                    f"{name}: this platform's MLA would not use Brevitas' values of this weight. "
                    "Leave the layer in float, or serve with VLLM_MLA_DISABLE=1."
                )
