"""Describes what a checkpoint holds, from its headers alone. This module imports no torch."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..models.names import expert_of
from .files import TensorHeader
from .float_share import float_share
from .headers import CheckpointHeaders
from .schema import Layer
from .tp_sizes import tp_sizes

_BYTES = {"uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4}


def _bytes(header: TensorHeader) -> int:
    # safetensors' own names, such as I64, have the bits in them.
    bits = re.search(r"\d+", header.dtype)
    return header.size * _BYTES.get(header.dtype, int(bits[0]) // 8 if bits else 1)


def _layer(checkpoint: CheckpointHeaders, layer: Layer) -> dict[str, Any]:
    """Describes one layer. Its size includes scales and other extra tensors, but not the bias."""
    headers = dict.fromkeys(layer.extra_shapes(), checkpoint.extra_headers)
    headers |= dict.fromkeys(layer.row_shapes().keys() - {"bias", "added_bias"}, checkpoint.headers)
    size = sum(_bytes(found[f"{layer.name}.{suffix}"]) for suffix, found in headers.items())
    return {
        "scheme": str(layer.scheme),
        "quantized_weight": layer.scheme.weight is not None,
        "rows": layer.out_features,
        "columns": layer.in_features,
        "bytes": size,
        "bits_per_weight": round(8 * size / (layer.out_features * layer.in_features), 3),
    }


def bits_per_weight(layers: Iterable[Mapping[str, Any]]) -> float | None:
    sizes = [(layer["bytes"], layer["rows"] * layer["columns"]) for layer in layers]
    return round(8 * sum(s for s, _ in sizes) / sum(n for _, n in sizes), 3) if sizes else None


def inspect(checkpoint: CheckpointHeaders, *, has_files: bool = True) -> dict[str, Any]:
    """Without `has_files`, the folder has only the headers and the records, and no tokenizer."""
    manifest, config = checkpoint.manifest, checkpoint.config
    layers = {name: _layer(checkpoint, layer) for name, layer in checkpoint.layers.items()}
    floats = {name: checkpoint.headers[name] for name in checkpoint.float_names()}
    share = float_share(checkpoint)
    files = {header.file for header in (checkpoint.headers | checkpoint.extra_headers).values()}
    has_experts = any(expert_of(name) is not None for name in checkpoint.headers)
    return {
        "format_version": manifest.format_version,
        "model_type": manifest.model_type,
        "dtype": manifest.dtype,
        "converted": manifest.origin == "converted",
        "parameters": share.parameters,
        "bytes": sum(file.stat().st_size for file in files),
        "bytes_in_bf16": 2 * share.parameters,
        "bits_per_weight": bits_per_weight(x for x in layers.values() if x["quantized_weight"]),
        "tp_sizes": tp_sizes(checkpoint),
        "expert_parallel_sizes": tp_sizes(checkpoint, split_experts=False) if has_experts else None,
        "depends_on_batch": manifest.depends_on_batch,
        "tied_head": bool(config.get("tie_word_embeddings")),
        "has_digests": checkpoint.digests is not None,
        "edits": checkpoint.edits() if has_files else checkpoint.edited_keys(),
        "layers": layers,
        "attention": {
            name: {"scheme": str(layer), "fp8_cache": layer.fits_fp8_cache}
            for name, layer in checkpoint.attention.items()
        },
        "float_tensors": {
            name: {"shape": list(header.shape), "dtype": header.dtype, "bytes": _bytes(header)}
            for name, header in floats.items()
        },
        **share.to_json(),
    }
