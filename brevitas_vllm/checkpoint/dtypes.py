"""Maps dtype names to torch dtypes. The schema uses only names, so that it needs no torch."""

import torch

from .schema import Layer

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(layer: Layer, suffix: str, model_dtype: torch.dtype) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, layer.dtype_of(suffix, dtype_name(model_dtype)))
    return dtype
