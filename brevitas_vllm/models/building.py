"""Builds transformers models without their weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D


def _on_meta_device(_: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


@contextmanager
def without_parameters() -> Iterator[None]:
    """Models built inside get no storage for parameters, but real buffers.

    Buffers such as rotary frequencies are not in a checkpoint, so they must be computed.
    """
    hook = nn.modules.module.register_module_parameter_registration_hook(_on_meta_device)
    with hook, torch.random.fork_rng(devices=[]):
        yield


def use_default_implementations(config: Any) -> None:
    """A config can name a repository of attention or expert code, which transformers would run."""
    config._attn_implementation = config._experts_implementation = None


def auto_class(config: Any) -> Any:
    takes_images = type(config) in AutoModelForImageTextToText._model_mapping
    return AutoModelForImageTextToText if takes_images else AutoModelForCausalLM


def weightless_model(config: Any, **options: Any) -> Any:
    """The model that a config describes, with no code from elsewhere and no parameter's values."""
    use_default_implementations(config)
    with without_parameters():
        return auto_class(config).from_config(config, trust_remote_code=False, **options)


def weight_shape(module: Any) -> tuple[int, ...]:
    """As `nn.Linear` has it: out_features, then in_features."""
    return tuple(module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1])
