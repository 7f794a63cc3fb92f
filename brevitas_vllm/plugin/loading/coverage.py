"""Fails the load if the checkpoint has a quantized layer that vLLM would not run through us."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_pp_group
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import StageMissingLayer

from ...checkpoint.schema import Manifest
from ...errors import WeightReadError
from ...models.names import in_tower
from ...refusals import REFUSALS, check_layer
from ...vllm_compat import Feature, require
from ...vllm_compat.contracts.serving import MISSING_ATTRIBUTE, MLA_BYPASSES
from ..attention.quantizers import served_attention
from ..method import BrevitasMethod, served_layers
from ..ranks import of_each_rank

# The arguments that build a layer again. Only these classes and a platform's replacements for them
# are safe to rebuild, because a model's own subclass may read its weight.
_ARGUMENTS: dict[type, Callable[[Any], dict[str, Any]]] = {
    ReplicatedLinear: lambda old: {
        "input_size": old.input_size,
        "output_size": old.output_size,
        "bias": old.bias is not None,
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


def rebuild_bypassed_layers(model: nn.Module, quant_config: Any) -> None:
    """Some models build a layer without `quant_config`. If it is quantized, build it again."""
    modules: list[tuple[str, Any]] = list(model.named_modules(remove_duplicate=False))
    rebuilt, classes = {}, {op_registry_oot.get(each.__name__, each): each for each in _ARGUMENTS}
    for path, old in modules:
        if type(old) not in classes or isinstance(old.quant_method, BrevitasMethod):
            continue
        if quant_config.checkpoint.layers_in(path, quant_config.packed_modules_mapping):
            with old.weight.device:
                rebuilt[old] = type(old)(
                    **_ARGUMENTS[classes[type(old)]](old),
                    params_dtype=old.params_dtype,
                    quant_config=quant_config,
                    prefix=path,
                )
    for path, old in modules:
        if old in rebuilt:
            model.set_submodule(path, rebuilt[old])


def forget_missing_layers(model: nn.Module) -> None:
    """vLLM's placeholder for a pooling model's head shows that head's method, but loads nothing."""
    for module in model.modules():
        if isinstance(module, StageMissingLayer):
            vars(module)["quant_method"] = None


def check_all_layers_are_served(model: nn.Module, manifest: Manifest) -> None:
    served = {name for layer in served_layers(model) for name in layer.quant_method.names}
    served.update(served_attention(model))
    # vLLM leaves the vision tower out if the user asked for the language model only.
    if any(isinstance(module, StageMissingLayer) for module in model.modules()):
        served |= set(filter(in_tower, manifest.layers))
    # A pooling model has no use for the head, and vLLM leaves that out too.
    if getattr(model, "is_pooling_model", False):
        served |= {name for name, entry in manifest.layers.items() if entry.kind == "head"}
    served = served.union(*of_each_rank(served, get_pp_group()))
    if unserved := [x for x in (*manifest.layers, *(manifest.attention or ())) if x not in served]:
        refusal = REFUSALS["unserved-layer"]
        raise refusal.error(unserved[0], model=type(model).__name__, count=len(unserved))


def _missing_attribute(layer: nn.Module, name: str) -> Any:
    # Dynamo can trace `hasattr` only if it ends in a plain AttributeError.
    if name == "weight" and name not in layer._parameters and not torch.compiler.is_compiling():
        method = vars(layer).get("quant_method")
        if isinstance(method, BrevitasMethod):
            raise WeightReadError(REFUSALS["vllm-weight-read"].message(method.names[0]))
    return nn.Module.__getattr__(layer, name)


def refuse_weight_reads() -> None:
    """Turns the bare AttributeError for a packed layer's `weight` into a refusal that names it."""
    for contract in MISSING_ATTRIBUTE:
        contract.set(_missing_attribute)


def check_mla(model: nn.Module, manifest: Manifest) -> None:
    """When it decodes, MLA uses the weight of `kv_b_proj` and does not call the layer."""
    for attention in model.modules():
        if not isinstance(attention, MLAAttention):
            continue
        require(Feature.MLA)
        for name in getattr(attention.kv_b_proj.quant_method, "names", ()):
            check_layer(manifest.layer(name).facts(absorbed_by_mla=True))
            if any(getattr(attention, flag.name, False) for flag in MLA_BYPASSES):
                raise REFUSALS["mla-back-end"].error(name)
