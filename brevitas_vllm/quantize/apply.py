"""`brevitas-vllm quantize`: loads a model, and has Brevitas quantize it."""

import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from brevitas.graph.quantize import layerwise_quantize
from brevitas.nn import QuantLinear
from brevitas_examples.common.generative.quantize import generate_quantizers
from torch import nn
from tqdm import tqdm

from ..checkpoint.companions import MODULES, copy_companions
from ..checkpoint.pretrained import PretrainedModel
from ..checkpoint.processors import tokenizer_of
from ..checkpoint.writer import write_config
from ..errors import RefusedError
from ..exporting.tokenization import check_processor, ensure_same_tokens
from ..models.architectures import head_of
from ..models.experts import router_names
from ..models.names import expands_latents, in_tower
from ..models.offloading import Offloaded, compute_on, offload
from ..refusals import REFUSALS
from ..utils.corpus import Corpus
from .attention import calibration_windows, quantize_attention
from .kept import kept_in_float
from .perplexity import Perplexity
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


def _try_processor(source: PretrainedModel, processor: Any) -> None:
    """`export` would refuse the same, but only after hours of calibration."""
    config = source.stored_config()
    check_processor(source.name, config, has_processor=hasattr(processor, "image_processor"))
    with tempfile.TemporaryDirectory() as folder:
        write_config(config, Path(folder))
        copy_companions(source.companions, Path(folder))
        ensure_same_tokens(Path(folder), processor)


def quantize(
    source: PretrainedModel,
    how: str | Path,
    calibration: Corpus | None,
    evaluation: Corpus | None,
    device: torch.device,
    scratch: Path,
    keep_float: Sequence[str] = (),
) -> tuple[Any, Any, Perplexity | None]:
    """Quantizes `source` by a preset's name or a recipe's path.

    Returns the model, its processor, and the `Perplexity` that measured the float model, if any.
    After a preset the model is offloaded, and needs the folder `scratch` for as long as it is used.
    """
    if isinstance(how, Path):
        # Brevitas' entry point takes seconds to import, and presets do without it.
        from .recipe import read_recipe, run_recipe

        arguments = read_recipe(how, source.name)
        if arguments[0].rotation == "fused_no_fx" and MODULES in source.companions:
            raise REFUSALS["rotated-pooling"].error(str(how))
    processor = source.processor()
    if processor is None and (evaluation or calibration or isinstance(how, Path)):
        raise RefusedError(
            f"{source.name} has no tokenizer, which a recipe, --calibration or --perplexity needs "
            "to read text. Put its files in that folder."
        )
    if processor is not None:
        _try_processor(source, processor)
    tokenizer = tokenizer_of(processor)
    perplexity = Perplexity(evaluation, tokenizer, device) if evaluation else None

    kept: list[str] = []

    def measured(model: Any) -> Any:
        kept.extend(kept_in_float(model, keep_float))
        if perplexity:
            perplexity.measure(model)
        return model

    if isinstance(how, Path):
        model = run_recipe(
            *arguments, calibration, lambda dtype: measured(source.model(dtype)), tokenizer, kept
        )
        return model, processor, perplexity
    windows = calibration_windows(calibration, tokenizer) if calibration else ()
    model = source.model(offload_to=scratch)
    compute_on(model, device)
    measured(model)
    if how in CALIBRATED_PRESETS:
        quantize_attention(model, CALIBRATED_PRESETS[how], windows, device)
    return apply_preset(model, how, kept), processor, perplexity
