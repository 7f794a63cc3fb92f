"""Maps dtype names to torch dtypes. The schema uses only names, so that it needs no torch."""

from collections.abc import Sequence

import torch

from ..errors import RefusedError
from .schema import Layer

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# As the names of the suite's cases have them.
SHORT_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_device_has(model: str, evaluated: torch.dtype, supported: Sequence[torch.dtype]) -> None:
    if evaluated not in supported:
        raise RefusedError(
            f"Brevitas evaluated {model} in {dtype_name(evaluated)}, which this device lacks. "
            f"Quantize it in another dtype, or pass --dtype {dtype_name(supported[0])} to serve "
            "it with other values than Brevitas gave."
        )


def dtype_of(layer: Layer, suffix: str, model_dtype: torch.dtype) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, layer.dtype_of(suffix, dtype_name(model_dtype)))
    return dtype
