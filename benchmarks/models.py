"""Checkpoints with random weights in the shapes of real models."""

from pathlib import Path
from typing import Any

import torch

from brevitas_vllm.numerics.linear import StoredLayer
from brevitas_vllm.numerics.specs import Scheme

from .cases import DEVICE, DTYPE, random_weight

POSITIONS = 1024
_COMMON = {"tie_word_embeddings": True, "max_position_embeddings": POSITIONS}
_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)


def _shape(*values: Any, **others: Any) -> dict[str, Any]:
    return _COMMON | dict(zip(_KEYS, values, strict=True)) | others


# SmolLM2-135M, Llama-3.2-1B and granite-3.1-1b-a400m, with all their blocks and whole vocabularies.
MODELS = {
    "smollm2": _shape("llama", 30, 576, 1536, 9, 3, 49152),
    "llama_1b": _shape("llama", 16, 2048, 8192, 32, 8, 128256),
    "granite_moe": _shape(
        "granitemoe", 24, 1024, 512, 16, 8, 49155, num_local_experts=32, num_experts_per_tok=8
    ),
}
# The tokens of a request's prompt. A CPU takes seconds for each 100 of them in the larger models.
PROMPTS = {
    name: 512 if DEVICE.type != "cpu" else 256 if name == "smollm2" else 64 for name in MODELS
}


def random_tensor(*shape: int) -> torch.Tensor:
    """A matrix keeps the size of its input, so that no value overflows or becomes subnormal."""
    size = (3 / shape[-1]) ** 0.5 if len(shape) > 1 else 1
    return torch.empty(shape, dtype=DTYPE, device=DEVICE).uniform_(-size, size)


def write_model(folder: Path, model: str, scheme: Scheme | None) -> dict[str, StoredLayer]:
    """Quantizes what the presets do, and leaves the head in float. Returns the quantized layers."""
    from transformers import AutoConfig

    from brevitas_vllm.checkpoint.dtypes import dtype_name
    from brevitas_vllm.checkpoint.headers import CheckpointHeaders
    from brevitas_vllm.checkpoint.schema import Layer, make_manifest
    from brevitas_vllm.checkpoint.writer import write_extras, write_weights
    from brevitas_vllm.models.building import weightless_model
    from brevitas_vllm.models.preparation import as_stored, replace_modules

    config = AutoConfig.for_model(**MODELS[model], dtype=DTYPE)
    weightless = weightless_model(config)
    config.architectures = [type(weightless).__name__]
    tensors, stored, layers = {}, {}, []
    for key, parameter in replace_modules(weightless, as_stored).named_parameters():
        name, shape = key.removesuffix(".weight"), parameter.shape
        if scheme and name.endswith("_proj"):
            weight = random_weight(scheme.weight, *shape)
            layers.append(Layer(name, scheme, *shape))
            own = {
                part: getattr(weight, part.removeprefix("weight_"))
                for part in layers[-1].row_widths()
            }
            stored[name] = StoredLayer(scheme, shape[1], own)
            tensors |= {f"{name}.{part}": tensor for part, tensor in own.items()}
        else:
            tensors[key] = random_tensor(*shape)
    if scheme:
        config.quantization_config = make_manifest(layers, dtype_name(DTYPE)).to_json()
    digests = write_weights(tensors.items(), folder)
    config.save_pretrained(folder)
    if scheme:
        write_extras({}, folder, digests)
        CheckpointHeaders(folder, being_written=True).write_records()
    return stored
