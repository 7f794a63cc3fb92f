"""Infers Brevitas' dtype from the stored weights, since the exported config.json says float32."""

from collections import Counter

import torch
from torch import Tensor

from ...checkpoint.dtypes import DTYPES, dtype_name
from ...checkpoint.reader import is_finite
from ...errors import RefusedError
from .brevitas_export import BrevitasExport
from .context import DAMAGED, Dtypes

_CHUNK = 1 << 18


def holds(dtype: torch.dtype, tensor: Tensor) -> bool:
    return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def _survey(source: BrevitasExport) -> tuple[torch.dtype, list[torch.dtype]]:
    """The dtype that most values are stored in, and those that fit all exactly, narrowest first."""
    holding = [torch.bfloat16, torch.float16, torch.float32]
    sizes: Counter[torch.dtype] = Counter()
    for name in source.left:
        tensor, wide = source.peek(name), source.may_stay_wide(name)
        if not tensor.is_floating_point() and not name.endswith((".weight", ".bias")):
            continue
        if tensor.dtype not in DTYPES.values():
            raise RefusedError(
                f"{name} is {tensor.dtype}, not one of {', '.join(DTYPES)}. {DAMAGED}"
            )
        sizes[tensor.dtype] += tensor.numel()
        for part in tensor.flatten().split(_CHUNK):
            if not is_finite(part):
                raise RefusedError(f"{name} has values that are not finite. {DAMAGED}")
            holding = [dtype for dtype in holding if wide or holds(dtype, part)]
    written = max(sizes, key=sizes.__getitem__, default=torch.float32)
    return written, sorted(holding, key=lambda dtype: (dtype.itemsize, dtype != written))


def choose_dtypes(source: BrevitasExport, given: str | None) -> tuple[Dtypes, list[str]]:
    written, holding = _survey(source)
    served = DTYPES[given] if given else holding[0]
    # Only float32 files can be an upcast of another model.
    evaluated = served if served in holding else holding[0]
    evaluated = evaluated if written == torch.float32 else written
    ran, name, lines = dtype_name(evaluated), dtype_name(served), []
    if not given:
        lines.append(
            f"Assumed the dtype {name}, the narrowest that holds the stored weights exactly; if "
            "Brevitas ran in another, pass --dtype."
        )
    if served != evaluated:
        lines.append(
            f"Not exact: Brevitas ran in {ran}. The weights' codes are its own, but scales, float "
            f"weights and activations are now in {name}."
        )
    return Dtypes(written, evaluated, served), lines


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype)
    if not is_finite(result) or (name.endswith("_scale") and not result.all()):
        raise RefusedError(
            f"{name} has values that {dtype_name(dtype)} is too narrow for. Pass --dtype float32."
        )
    return result
