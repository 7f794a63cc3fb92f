"""Has Brevitas quantize a model's linear layers by a preset, with plain rounding."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from brevitas.graph.quantize import layerwise_quantize
from brevitas.nn import QuantLinear
from brevitas_examples.common.generative.quantize import generate_quantizers
from torch import nn
from tqdm import tqdm

from ..models.architectures import head_of
from ..models.experts import router_names
from ..models.names import expands_latents, in_tower
from ..models.offloading import Offloaded, offload
from .presets import CALIBRATED_PRESETS, DEFAULTS, PRESETS


def quantizers(settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """Brevitas' weight and input quantizer, given arguments for its `generate_quantizers`."""
    made = generate_quantizers(**{**DEFAULTS, **settings})
    return made["weight_quant"], made["linear_input_quant"]


def linear_names(model: Any) -> list[str]:
    """The layers that Brevitas can quantize, except the head, routers and any vision tower."""
    head, routers = head_of(model), router_names(model)
    return [
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear
        and not (module is head or in_tower(name) or f"{name}.".startswith(routers))
    ]


@torch.no_grad()
def apply_preset(model: Any, preset: str, kept: Collection[str] = ()) -> Any:
    """Layers that are offloaded stay so, and only one is in memory at a time."""
    weight, inputs = quantizers((PRESETS | CALIBRATED_PRESETS)[preset])
    names, offloaded = [x for x in linear_names(model) if x not in kept], Offloaded(model)
    if inputs and any(map(expands_latents, names)):
        print("Leaving the inputs of kv_b_proj in float, as MLA needs.", file=sys.stderr)
    for name in tqdm(names, "Quantizing", unit="layer", disable=None):
        arguments = {"weight_quant": weight, "dtype": model.dtype}
        arguments["input_quant"] = None if expands_latents(name) else inputs
        layer = model.get_submodule(name)
        holder, device = nn.Sequential(offloaded.resident(layer)), offloaded.device_of(layer.weight)
        layerwise_quantize(holder, compute_layer_map={nn.Linear: (QuantLinear, arguments)})
        # As Brevitas' own entry point does, cast the constants that it made in float32.
        quantized = holder[0].to(device, model.dtype).eval()
        model.set_submodule(
            name, offload(quantized, device, like=layer) if layer.weight.is_meta else quantized
        )
    return model
