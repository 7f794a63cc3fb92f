"""What a checkpoint has besides quantized layers: the config, and the float tensors."""

import copy
import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from brevitas.nn import QuantScaledDotProductAttention
from brevitas.nn.mixin.parameter import QuantWeightMixin
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...checkpoint.dtypes import dtype_name
from ...models.configs import Config
from ...models.departures import for_vllm
from ...models.experts import Experts, fused_again, fused_layout
from ...models.implied import with_implied_values
from ...models.offloading import Offloaded
from ...models.preparation import as_stored
from .quant_model import QuantModel


def is_tied(quant_model: QuantModel) -> bool:
    """Whether the head is still tied. Quantization can untie it without updating the config."""
    model, head = quant_model.model, quant_model.head
    if head is None or not getattr(model.config, "tie_word_embeddings", False):
        return False
    embedding = model.get_input_embeddings()
    quantized = any(
        quant_module.module in (head, embedding) for quant_module in quant_model.layers.values()
    )
    if quantized or head.weight is embedding.weight:
        return not quantized
    weights = (each.get_parameter("weight") for each in (head, embedding))
    return torch.equal(*(quant_model.offloaded.read(weight).cpu() for weight in weights))


def stored_config(quant_model: QuantModel) -> Config:
    model, tied = quant_model.model, is_tied(quant_model)
    config = copy.deepcopy(model.config)
    config.architectures = config.architectures or [type(model).__name__]
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
    stored: Config = json.loads(config.to_json_string())
    if translate := quant_model.architecture.stored.config:
        stored = translate(json.loads(config.to_json_string(use_diff=False)))
    # The checkpoint has no code of its own for the model.
    stored.pop("auto_map", None)
    stored = for_vllm(with_implied_values(stored, config))
    return stored | {"dtype": dtype_name(model.dtype), "tie_word_embeddings": tied}


def _stays_fused(module: Any, path: str, quantized: set[str]) -> bool:
    """vLLM loads float experts with biases only as the fused tensors that transformers has."""
    if not isinstance(module, Experts):
        return bool((layout := fused_layout(module)) and layout.has_bias)
    first: Any = module[0]
    return first.layout.has_bias and not any(name.startswith(f"{path}.") for name in quantized)


def _float_modules(
    module: nn.Module, path: str, skipped: set[str], offloaded: Offloaded
) -> Iterator[tuple[str, Any]]:
    """Yields the modules outside `skipped`, with their paths.

    This avoids `state_dict`, which Brevitas overrides and which would visit every quantizer.
    """
    if path in skipped or isinstance(module, QuantScaledDotProductAttention):
        return
    if _stays_fused(module, path, skipped):
        yield path, module
        return
    if as_stored(module) is not None:
        module = as_stored(offloaded.resident(module))  # type: ignore[assignment]
    yield path, module
    # A Brevitas layer that gets here has its quantizers off, and their state is not exported.
    if not isinstance(module, QuantWeightMixin):
        for name, child in module._modules.items():
            if child is not None:
                yield from _float_modules(child, f"{path}.{name}".lstrip("."), skipped, offloaded)


def float_tensors(quant_model: QuantModel) -> Iterator[tuple[str, Tensor]]:
    model, tied_head = quant_model.model, quant_model.head if is_tied(quant_model) else None
    quantized = {quant_module.path for quant_module in quant_model.layers.values()}
    for path, module in _float_modules(model, "", quantized, quant_model.offloaded):
        unstored = set(module._non_persistent_buffers_set)
        if module is tied_head:
            unstored.add("weight")
        if isinstance(module, nn.Linear) and not quant_model.has_bias(path):
            unstored.add("bias")  # all zero, or this would be one of the quantized layers
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        if isinstance(module, Experts) and _stays_fused(module, path, quantized):
            own = chain(fused_again(module, quant_model.offloaded.read))
        for suffix, tensor in own:
            if suffix not in unstored and (
                name := quant_model.stored_name(f"{path}.{suffix}".lstrip("."))
            ):
                values = quant_model.offloaded.read(tensor, name)
                yield name, _as_configured(quant_model, path, module, values)


def _as_configured(quant_model: QuantModel, path: str, module: nn.Module, tensor: Tensor) -> Tensor:
    if isinstance(quant_model.configured.get(path), Conv1D) and isinstance(module, nn.Linear):
        return tensor.t()
    if isinstance(module, nn.Embedding) and quant_model.architecture.trims_embedding:
        return tensor[: quant_model.model.config.get_text_config().vocab_size]
    return tensor
