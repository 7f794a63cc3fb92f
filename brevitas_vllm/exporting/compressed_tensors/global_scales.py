"""Splits a weight's scales into NVFP4's two parts: e4m3 codes, and one power of two."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...checkpoint.reader import Checkpoint
from ...models.names import fused_with
from ...refusals import REFUSALS
from .schemes import WeightArgs

_E4M3 = torch.float8_e4m3fn
_SIGNIFICANT_BITS = 4
# Beyond this, float32 cannot hold both the global scale and the reciprocal that vLLM takes.
_LARGEST_EXPONENT = 126


def _magnitudes(checkpoint: Checkpoint, name: str) -> Tensor:
    """The layer's distinct scales in ascending order. Their signs can go into the codes."""
    scales: Tensor = checkpoint.weights.read(f"{name}.weight_scale").abs().double().unique()
    if (scales.frexp().mantissa * 2**_SIGNIFICANT_BITS).frac().any():
        raise REFUSALS["ct-unquantized-scales"].error(name)
    return scales


def _shared_scale(scales: Mapping[str, Tensor]) -> float:
    """The largest power of two that keeps all in range. A smaller one could only lose bits."""
    owner = max(scales, key=lambda name: float(scales[name][-1]))
    largest = float(scales[owner][-1])
    exponent = math.floor(math.log2(torch.finfo(_E4M3).max / largest)) if largest else 0
    shared = 2.0 ** min(exponent, _LARGEST_EXPONENT)
    for name, own in scales.items():
        # Marlin, which serves these weights, turns e4m3's subnormal scales into zero.
        if len(lost := own[(own > 0) & (own * shared < torch.finfo(_E4M3).tiny)]):
            raise REFUSALS["ct-scale-range"].error(
                name, smallest=float(lost[0]), largest=largest, owner=owner
            )
    return shared


def choose_global_scales(
    checkpoint: Checkpoint, chosen: Mapping[str, WeightArgs]
) -> dict[str, float]:
    """For each NVFP4 layer, what the library divides its e4m3 scales by.

    vLLM keeps only one for the layers that it fuses, so those get the same.
    """
    fused: dict[str, dict[str, Tensor]] = {}
    for name in (name for name, args in chosen.items() if args.is_nvfp4):
        fused.setdefault(fused_with(name), {})[name] = _magnitudes(checkpoint, name)
    shared = {first: _shared_scale(scales) for first, scales in fused.items()}
    return {name: shared[first] for first, scales in fused.items() for name in scales}
