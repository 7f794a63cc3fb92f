"""`brevitas-vllm quantize`: loads a model, has Brevitas quantize it, and exports it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from brevitas.graph.quantize import layerwise_quantize
from brevitas.nn import QuantLinear
from brevitas_examples.common.generative.quantize import generate_quantizers
from torch import nn
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file

from ..errors import RefusedError
from ..format.writer import check_target
from ..presets import DEFAULTS, PRESETS
from .export import export


def quantizers(settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """Brevitas' weight and input quantizer, given arguments for its `generate_quantizers`."""
    made = generate_quantizers(**{**DEFAULTS, **settings})
    return made["weight_quant"], made["linear_input_quant"]


def linear_names(model: Any) -> list[str]:
    """The layers that Brevitas can quantize, but for the head."""
    head = model.get_output_embeddings()
    return [name for name, m in model.named_modules() if type(m) is nn.Linear and m is not head]


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise RefusedError(f"Cannot load the model {source}: {error}") from None


def _prepare(source: str, folder: Path) -> Any:
    """Check what can be checked before any work is done. Returns the tokenizer, if there is one."""
    check_target(folder)
    with _loading(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantized already. Start from the float model.")
        files = "tokenizer_config.json", "tokenizer.json"
        if any(
            cached_file(source, file, _raise_exceptions_for_missing_entries=False) for file in files
        ):
            return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    return None


@torch.no_grad()
def quantize_with_preset(source: str, preset: str, folder: Path) -> None:
    tokenizer = _prepare(source, folder)
    with _loading(source):
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto", trust_remote_code=False)
    weight, inputs = quantizers(PRESETS[preset])
    arguments = {"weight_quant": weight, "input_quant": inputs, "dtype": model.dtype}
    for name in tqdm(linear_names(model), "Quantizing", unit="layer"):
        holder = nn.Sequential(model.get_submodule(name))
        layerwise_quantize(holder, compute_layer_map={nn.Linear: (QuantLinear, arguments)})
        # As Brevitas' own entry point does, cast the constants that it made in float32.
        model.set_submodule(name, holder[0].to(model.dtype).eval())
    export(model, folder, tokenizer)


def quantize_with_recipe(source: str, config: Path, calibration: Path | None, folder: Path) -> None:
    # Brevitas' entry point takes seconds to import, and presets do without it.
    from .recipe import read_recipe, run_recipe

    arguments = read_recipe(config, source)
    tokenizer = _prepare(source, folder)
    if tokenizer is None:
        raise RefusedError(f"{source} has no tokenizer, and a recipe needs one to read its data.")
    export(run_recipe(*arguments, calibration, tokenizer), folder, tokenizer)
