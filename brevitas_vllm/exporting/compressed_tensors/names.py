"""What loaders call the layers of a checkpoint, for the config's `targets` and `ignore`."""

from collections.abc import Collection
from typing import Any

from torch import nn

from ...checkpoint.headers import CheckpointHeaders
from ...checkpoint.rebuild import names_in_model
from ...models.architectures import architecture_of
from ...models.names import rename


def module_paths(checkpoint: CheckpointHeaders, model: Any, name: str) -> list[str]:
    """A fused `qkv_proj` of the checkpoint may be three modules in transformers."""
    return list(names_in_model(model, architecture_of(checkpoint.manifest.model_type), name))


def aliases(checkpoint: CheckpointHeaders, model: Any, name: str) -> list[str]:
    """A layer's names in the files, in transformers and in vLLM, which are mostly the same."""
    rules = architecture_of(checkpoint.manifest.model_type).vllm_prefixes.rules(checkpoint.config)
    names = name, *module_paths(checkpoint, model, name), rename(name, rules) or name
    return list(dict.fromkeys(names))


def float_layers(checkpoint: CheckpointHeaders, model: Any, quantized: Collection[str]) -> list[str]:
    """All that a loader might build as a linear layer, but must not quantize.

    A router is one in vLLM, though not in transformers. A tied head has no tensor of its own.
    """
    headers, modules = checkpoint.headers, dict(model.named_modules())
    matrices = (n for n in headers if n.endswith(".weight") and len(headers[n].shape) > 1)
    stored = [
        name
        for name in (each.removesuffix(".weight") for each in matrices)
        if not isinstance(modules.get(module_paths(checkpoint, model, name)[0]), nn.Embedding)
    ]
    known = {path for name in (*stored, *quantized) for path in module_paths(checkpoint, model, name)}
    linear = (path for path, module in modules.items() if isinstance(module, nn.Linear))
    return [*stored, *(path for path in linear if path not in known)]
