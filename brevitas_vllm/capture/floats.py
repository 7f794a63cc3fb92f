"""What a checkpoint has besides quantized layers: the config, and the float tensors."""

import copy
import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from brevitas.nn.mixin.parameter import QuantWeightMixin
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..architectures.configs import Config
from ..format.dtypes import dtype_name
from ..preparation import as_stored
from .structure import Structure


def is_tied(structure: Structure) -> bool:
    """Quantization can untie the head and leave the config saying otherwise."""
    model, head = structure.model, structure.head
    if head is None or not getattr(model.config, "tie_word_embeddings", False):
        return False
    embedding = model.get_input_embeddings()
    quantized = any(found.module in (head, embedding) for found in structure.layers.values())
    return not quantized and torch.equal(head.get_parameter("weight"), embedding.weight)


def stored_config(structure: Structure) -> Config:
    model, tied = structure.model, is_tied(structure)
    config = copy.deepcopy(model.config)
    config.architectures = config.architectures or [type(model).__name__]
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
    stored: Config = json.loads(config.to_json_string())
    if translate := structure.architecture.stored.config:
        stored = translate(json.loads(config.to_json_string(use_diff=False)))
    # The checkpoint has no code of its own for the model.
    stored.pop("auto_map", None)
    return stored | {"dtype": dtype_name(model.dtype), "tie_word_embeddings": tied}


def _float_modules(module: nn.Module, path: str, skipped: set[str]) -> Iterator[tuple[str, Any]]:
    """Not by `state_dict`, which Brevitas overrides and which would visit every quantizer."""
    if path in skipped:
        return
    stored = as_stored(module)
    module = module if stored is None else stored
    yield path, module
    # The quantizers of such a layer are off, and their state is no weight.
    if not isinstance(module, QuantWeightMixin):
        for name, child in module._modules.items():
            if child is not None:
                yield from _float_modules(child, f"{path}.{name}".lstrip("."), skipped)


def float_tensors(structure: Structure) -> Iterator[tuple[str, Tensor]]:
    model, tied_head = structure.model, structure.head if is_tied(structure) else None
    quantized = {found.path for found in structure.layers.values()}
    for path, module in _float_modules(model, "", quantized):
        unstored = set(module._non_persistent_buffers_set)
        if module is tied_head:
            unstored.add("weight")
        if isinstance(module, nn.Linear) and not structure.has_bias(path):
            unstored.add("bias")  # all zero, or this would be one of the quantized layers
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        for suffix, tensor in own:
            if suffix not in unstored and (
                name := structure.stored_name(f"{path}.{suffix}".lstrip("."))
            ):
                yield name, _as_configured(structure, path, module, tensor.detach())


def _as_configured(structure: Structure, path: str, module: nn.Module, tensor: Tensor) -> Tensor:
    if isinstance(structure.configured.get(path), Conv1D) and isinstance(module, nn.Linear):
        return tensor.t()
    if isinstance(module, nn.Embedding) and structure.architecture.trims_embedding:
        return tensor[: structure.model.config.get_text_config().vocab_size]
    return tensor
