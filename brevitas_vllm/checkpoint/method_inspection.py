"""Describes a checkpoint of another method, and its departures from its scales alone."""

from collections import defaultdict
from typing import Any

from ..methods.departures import neighbours_of, open_to
from ..models.departures import open_departures
from .method_checkpoint import MethodCheckpoint


def _departures(checkpoint: MethodCheckpoint) -> dict[str, Any]:
    layers = checkpoint.method_layers
    neighbours, errors = neighbours_of(layers.values()), defaultdict[str, dict[str, float]](dict)
    for name, layer in layers.items():
        for departure, error in open_to(layer, neighbours[name]).items():
            errors[departure][name] = round(error, 6)
    model = checkpoint.weightless_model()
    return {**errors, **{name: {} for name in open_departures(model)}}


def inspect_method(checkpoint: MethodCheckpoint, *, has_values: bool = True) -> dict[str, Any]:
    """Without `has_values`, the folder has only the tensors' headers."""
    files = {header.file for header in checkpoint.headers.values()}
    return {
        "method": checkpoint.method,
        "model_type": checkpoint.config["model_type"],
        "dtype": str(checkpoint.dtype).removeprefix("torch."),
        "bytes": sum(file.stat().st_size for file in files),
        "fp8_cache": checkpoint.fp8_cache,
        "layers": {
            name: {"scheme": layer.scheme, "shape": list(layer.shape)}
            for name, layer in checkpoint.method_layers.items()
        },
        "departures": _departures(checkpoint) if has_values else None,
    }
