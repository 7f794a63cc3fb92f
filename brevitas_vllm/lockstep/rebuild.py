"""A reference made from a checkpoint alone, with transformers and plain torch."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from ..errors import RefusedError
from ..format.reader import Checkpoint
from ..format.schema import DAMAGED
from ..format.witness import check_witnesses
from .reference import Reference


def _without_storage(_: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)


def without_parameters() -> AbstractContextManager[Any]:
    """Models built inside take no memory but for their buffers, which checkpoints do not store."""
    return nn.modules.module.register_module_parameter_registration_hook(_without_storage)


def _empty_model(checkpoint: Checkpoint) -> Any:
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        del config.quantization_config
        with without_parameters():
            return AutoModelForCausalLM.from_config(
                config, dtype=checkpoint.dtype, trust_remote_code=False
            )
    except ValueError as error:
        cause = str(error).splitlines()[0]
        raise RefusedError(f"transformers cannot build the model in config.json: {cause}") from None


def _disagreements(model: Any, checkpoint: Checkpoint) -> list[str]:
    """Load the float tensors, and list where the checkpoint and its config.json differ."""
    modules = dict(model.named_modules())
    for name, layer in checkpoint.layers.items():
        module = modules.get(name)
        if not isinstance(module, nn.Embedding if layer.kind == "embedding" else nn.Linear):
            return [f"the model has no {layer.kind} layer {name}"]
        if module.weight.shape != (layer.rows, layer.columns):
            return [f"{name} has another shape in the model"]
        if (layer.bias == "model") != (getattr(module, "bias", None) is not None):
            return [f"{name} has a bias in only one of them"]

    needed = model.state_dict()
    tensors = {name: checkpoint.weights.read(name) for name in checkpoint.float_names()}
    for name, tensor in tensors.items():
        if name not in needed or needed[name].shape != tensor.shape:
            return [f"{name} of shape {list(tensor.shape)} has no place in the model"]
    model.load_state_dict(tensors, strict=False, assign=True)
    model.tie_weights()
    return [
        f"{name} is missing"
        for name, parameter in model.named_parameters()
        if parameter.is_meta and name.rpartition(".")[0] not in checkpoint.layers
    ]


def rebuild(checkpoint: Checkpoint, way_out: str = DAMAGED) -> Reference:
    """Its arithmetic is first held to the codes that Brevitas left in the checkpoint."""
    check_witnesses(checkpoint)
    with torch.random.fork_rng(devices=[]):
        model = _empty_model(checkpoint)
    if problems := _disagreements(model, checkpoint):
        raise RefusedError(f"The tensors and the config disagree: {problems[0]}. {way_out}")
    return Reference(
        "rebuilt from the checkpoint, and checked against Brevitas' witnesses",
        model,
        checkpoint.layers,
        lambda name, device: checkpoint.load(name).to(device),
    )
