"""`brevitas-vllm quantize`: loads a model, has Brevitas quantize it, and exports it."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from brevitas.graph.quantize import layerwise_quantize
from brevitas.nn import QuantLinear
from brevitas_examples.common.generative.quantize import generate_quantizers
from torch import nn
from tqdm import tqdm

from ..architectures import head_of
from ..architectures.names import expands_latents, in_tower
from ..errors import RefusedError
from ..format.writer import check_target
from ..preparation import router_names
from ..presets import DEFAULTS, PRESETS
from .export import export
from .source import Source


def quantizers(settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """Brevitas' weight and input quantizer, given arguments for its `generate_quantizers`."""
    made = generate_quantizers(**{**DEFAULTS, **settings})
    return made["weight_quant"], made["linear_input_quant"]


def linear_names(model: Any) -> list[str]:
    """The layers that Brevitas can quantize, but for the head, routers and any vision tower."""
    head, routers = head_of(model), router_names(model)
    return [
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear
        and not (module is head or in_tower(name) or f"{name}.".startswith(routers))
    ]


@torch.no_grad()
def quantize_with_preset(source: Source, preset: str, folder: Path) -> None:
    check_target(folder)
    tokenizer, model = source.processor(), source.model()
    weight, inputs = quantizers(PRESETS[preset])
    names = linear_names(model)
    if inputs and any(map(expands_latents, names)):
        print("Leaving the inputs of kv_b_proj in float, as MLA needs.", file=sys.stderr)
    for name in tqdm(names, "Quantizing", unit="layer"):
        arguments = {"weight_quant": weight, "dtype": model.dtype}
        arguments["input_quant"] = None if expands_latents(name) else inputs
        holder = nn.Sequential(model.get_submodule(name))
        layerwise_quantize(holder, compute_layer_map={nn.Linear: (QuantLinear, arguments)})
        # As Brevitas' own entry point does, cast the constants that it made in float32.
        model.set_submodule(name, holder[0].to(model.dtype).eval())
    export(model, folder, tokenizer)


def quantize_with_recipe(
    source: Source, config: Path, calibration: Path | None, folder: Path
) -> None:
    # Brevitas' entry point takes seconds to import, and presets do without it.
    from .recipe import read_recipe, run_recipe

    arguments = read_recipe(config, source.name)
    check_target(folder)
    if (processor := source.processor()) is None:
        raise RefusedError(
            f"{source.name} has no tokenizer, and a recipe needs one to read its data."
        )
    tokenizer = getattr(processor, "tokenizer", processor)
    export(run_recipe(*arguments, calibration, source, tokenizer), folder, processor)
