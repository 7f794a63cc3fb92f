"""`brevitas-vllm quantize`: Brevitas' own quantizers, in schemes that need no calibration data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from brevitas.graph.quantize import layerwise_quantize
from brevitas_examples.common.generative.quantize import generate_quant_maps, generate_quantizers
from torch import nn
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import has_file

from ..errors import RefusedError
from ..format.writer import check_target
from ..presets import DEFAULTS, PRESETS
from .export import export


def layer_map(settings: Mapping[str, Any], dtype: torch.dtype) -> dict[Any, Any]:
    """Brevitas' replacement for linear layers, given arguments for its `generate_quantizers`."""
    quantizers = generate_quantizers(**{**DEFAULTS, **settings})
    maps = generate_quant_maps(**quantizers, dtype=dtype, device="cpu", quantize_embedding=False)
    return {nn.Linear: maps[nn.Linear]}


@torch.no_grad()
def quantize_layer(model: nn.Module, name: str, replacements: dict[Any, Any]) -> nn.Module:
    holder = nn.Sequential(model.get_submodule(name))
    layer: nn.Module = layerwise_quantize(holder, compute_layer_map=replacements)[0].eval()
    model.set_submodule(name, layer)
    return layer


def linear_names(model: Any) -> list[str]:
    """The layers that Brevitas can quantize, but for the head."""
    head = model.get_output_embeddings()
    return [name for name, m in model.named_modules() if type(m) is nn.Linear and m is not head]


def _load(source: str) -> tuple[Any, Any]:
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantized already. Start from the float model.")
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto", trust_remote_code=False)
        has_tokenizer = any(
            has_file(source, f) for f in ("tokenizer_config.json", "tokenizer.json")
        )
        tokenizer = (
            AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            if has_tokenizer
            else None
        )
    except (OSError, ValueError) as error:
        raise RefusedError(f"Cannot load the model {source}: {error}") from None
    return model, tokenizer


def quantize_model(source: str, preset: str, folder: Path) -> None:
    check_target(folder)
    model, tokenizer = _load(source)
    replacements = layer_map(PRESETS[preset], model.dtype)
    for name in tqdm(linear_names(model), "Quantizing", unit="layer"):
        # As Brevitas' own entry point does, cast the constants that it made in float32.
        quantize_layer(model, name, replacements).to(model.dtype)
    export(model, folder, tokenizer)
