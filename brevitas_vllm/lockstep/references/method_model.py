"""The reference for another quantization method: transformers' model, and that method's library."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...checkpoint.method_checkpoint import MethodCheckpoint
from ...checkpoint.pretrained import DAMAGED_MODEL
from ...errors import RefusedError
from ...methods import METHODS
from ...methods.activations import quantizer_of
from ...methods.departures import Neighbours, followed, neighbours_of
from ...methods.layer import MethodLayer, unsupported
from ...models.experts import as_separate_experts, expert_blocks
from ...models.names import EXPERTS_FROM_W123, block_of, expert_of, in_tower, rename
from ...models.preparation import replace_modules
from ...numerics.linear import Evaluation, Overrides
from .float_model import float_reference
from .precise import outside_precise_mode
from .reference import KEPT_WEIGHT_BYTES, Evaluate, Reference


def _evaluator(layer: MethodLayer, bias: Tensor | None, device: torch.device) -> Evaluate:
    weight = layer.dequantize(device)

    def evaluate(x: Tensor, _: Overrides | None) -> Evaluation:
        values, _flips = quantizer_of(layer, torch.zeros(len(x), dtype=torch.int64))(x.float())
        output = linear(values, weight, None if bias is None else bias.to(weight)).to(x.dtype)
        return Evaluation(values.to(x.dtype), weight.to(x.dtype), output, output, bias)

    return evaluate


class MethodLinear(nn.Module):
    """One layer of an expert. It holds no weight, and has the library decode one for each call."""

    def __init__(self, as_accepted: MethodLayer, bias: Tensor | None) -> None:
        super().__init__()
        self.name, self._layer, self.bias = as_accepted.name, as_accepted, bias

    def forward(self, x: Tensor) -> Tensor:
        evaluate = outside_precise_mode(_evaluator(self._layer, self.bias, x.device))
        output: Tensor = evaluate(x.flatten(0, -2), None).output
        return output.view(*x.shape[:-1], -1)


def _place(name: str) -> tuple[int, int | None, str]:
    """The same for an expert's layer in a checkpoint and in transformers' model."""
    return block_of(name), expert_of(name), str(rename(name, EXPERTS_FROM_W123)).rpartition(".")[2]


def _quantize_experts(
    model: Any, layers: Mapping[str, MethodLayer], checkpoint: MethodCheckpoint
) -> None:
    own = {_place(x): layer for x, layer in layers.items() if not in_tower(x)}
    blocks = {block for block, expert, _ in own if expert is not None}
    chosen = [block for path, block in expert_blocks(model) if block_of(f"{path}.") in blocks]
    modules = {*chosen, *(block.experts for block in chosen)}

    def separate(module: nn.Module) -> nn.Module | None:
        return as_separate_experts(module) if module in modules else None

    for path, module in list(replace_modules(model, separate).named_modules()):
        if (
            isinstance(module, nn.Linear)
            and expert_of(path) is not None
            and block_of(path) in blocks
        ):
            if (layer := own.get(_place(path))) is None:
                raise unsupported(path, "float weights among quantized experts")
            bias = checkpoint.bias_of(layer.name)
            if (module.weight.shape, module.bias is None) != (layer.shape, bias is None):
                raise RefusedError(f"{layer.name} does not fit config.json. {DAMAGED_MODEL}")
            model.set_submodule(path, MethodLinear(layer, bias))


def _kept_decoded(layers: Mapping[str, MethodLayer]) -> Mapping[str, MethodLayer]:
    """Each workload needs each weight, so a model that has room for them decodes them once."""
    if sum(4 * torch.Size(each.shape).numel() for each in layers.values()) > KEPT_WEIGHT_BYTES:
        return layers
    return {name: replace(x, dequantize=cache(x.dequantize)) for name, x in layers.items()}


def method_reference(
    checkpoint: MethodCheckpoint,
    dtype: torch.dtype | None = None,
    accept: Collection[str] = (),
    *,
    fp8_cache: bool,
) -> Reference:
    """`fp8_cache` says how the engine keeps its KV cache, which its flags may choose."""
    model, layers = checkpoint.load_model(dtype), _kept_decoded(checkpoint.method_layers)
    neighbours: Mapping[str, Neighbours] = neighbours_of(layers.values())
    as_accepted = {name: followed(x, neighbours[name], accept) for name, x in layers.items()}
    _quantize_experts(model, as_accepted, checkpoint)
    floats = float_reference(model)
    paths = {ref.name: path for path, ref in floats.modules.items()}

    def evaluator(name: str, device: torch.device) -> Evaluate:
        if name not in layers or floats.layers[name].kind == "embedding":
            return floats.evaluator(name, device)
        bias = getattr(model.get_submodule(paths[name]), "bias", None)
        bias = None if bias is None else floats.values_of(f"{name}.bias", bias)
        return _evaluator(as_accepted[name], bias, device)

    if fp8_cache and getattr(model.config.get_text_config(), "kv_lora_rank", None):
        raise unsupported(str(checkpoint.folder), "an FP8 KV cache in MLA")
    description = (
        f"transformers' {type(model).__name__}, with the {checkpoint.method} weights as decoded by "
        + METHODS[checkpoint.method].oracle
        + ", and keys and values in FP8" * fp8_cache
        + ", and without the checkpoint's FP8 KV cache" * (checkpoint.fp8_cache > fp8_cache)
    )
    return replace(
        floats,
        description=description,
        evaluator=evaluator,
        method_layers=layers,
        neighbours=neighbours,
        kv_scales=checkpoint.kv_scales() if fp8_cache else None,
    )
