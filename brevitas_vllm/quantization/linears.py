"""The layers that a preset quantizes, and Brevitas' quantizers for them."""

from collections.abc import Mapping
from typing import Any

from brevitas_examples.common.generative.quantize import generate_quantizers
from torch import nn

from ..models.architectures import head_of
from ..models.experts import router_names
from ..models.names import in_tower
from .presets import DEFAULTS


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
