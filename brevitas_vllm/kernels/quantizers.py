"""Fused activation quantizers, which reproduce Brevitas' codes with lookup tables.

A 16-bit dtype has only 65,536 values, so torch runs Brevitas' own steps on all of them once, on the
device. One table maps a statistic to its scale, and another maps a scaled value to its code.
A fused loop then only divides, adds and rounds as IEEE 754 says, and needs no logarithm.

Quantized scales take two more tables. The loop itself divides and multiplies by the global scale
between them, so layers that differ only in that scale share their tables and their compiled code.
"""

from abc import ABC, abstractmethod
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from ..numerics.activations import (
    Gather,
    after_scale_quantizer,
    before_scale_quantizer,
    quantize,
    to_codes,
    to_scale_codes,
)
from ..numerics.sharding import Shard
from ..numerics.specs import ActivationSpec
from ..numerics.tensors import Quantized


def _every_value(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(1 << 16, dtype=torch.int32, device=device).short().view(dtype)


@cache
def code_lookup(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> Tensor:
    return to_codes(_every_value(dtype, device), spec)


@cache
def scale_lookup(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its first row takes a statistic. Quantized scales have two more, for the later steps."""
    values, rule = _every_value(dtype, device), spec.dynamic
    assert rule is not None
    rows = [before_scale_quantizer(values, spec, rule)]
    if rule.quantizer:
        rows += [to_scale_codes(values, rule.quantizer), after_scale_quantizer(values, spec, rule)]
    return torch.stack(rows)


class QuantizerKernel(ABC):
    """Quantizes one rank's columns. A static or global scale is a scalar, or one for each token."""

    name: ClassVar[str]

    def __init__(self, spec: ActivationSpec, shard: Shard, gather: Gather | None) -> None:
        self.spec, self.shard, self._gather = spec, shard, gather
        # Whether a matmul kernel will need the dequantized values as well as the codes.
        self.with_values = False

    @staticmethod
    @abstractmethod
    def supports(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> bool: ...

    @abstractmethod
    def _quantize(
        self, x: Tensor, scale: Tensor | None, zero_point: Tensor | None, is_padding: Tensor | None
    ) -> Quantized: ...

    def __call__(
        self,
        x: Tensor,
        scale: Tensor | None,
        zero_point: Tensor | None,
        is_padding: Tensor | None = None,
    ) -> Quantized:
        """The rows that `is_padding` marks are left out of a dynamic per-tensor scale."""
        if x.shape[1:] != (self.shard.size,):
            raise ValueError(f"{self.name} takes [tokens, {self.shard.size}], not {list(x.shape)}")
        return self._quantize(x, scale, zero_point, is_padding)


def checked_global_scale(spec: ActivationSpec, scale: Tensor | None, x: Tensor) -> Tensor | None:
    """The global scale if `spec` has one. A fused loop reads it without checking bounds."""
    if spec.scale_quantizer is None:
        return None
    assert scale is not None, "quantized scales need their global scale"
    if (scale.dtype, scale.device) != (x.dtype, x.device) or scale.numel() not in (1, len(x)):
        raise ValueError(
            f"{len(x)} tokens in {x.dtype} on {x.device} cannot have a global scale of "
            f"{list(scale.shape)} in {scale.dtype} on {scale.device}"
        )
    return scale.contiguous()


def without_padding(x: Tensor, is_padding: Tensor | None) -> Tensor:
    """Each padding row becomes a copy of the first token's, which changes no statistic."""
    return x if is_padding is None else torch.where(is_padding[:, None], x[:1], x)


class PortableQuantizer(QuantizerKernel):
    name = "portable"

    @staticmethod
    def supports(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> bool:
        return True

    def _quantize(
        self, x: Tensor, scale: Tensor | None, zero_point: Tensor | None, is_padding: Tensor | None
    ) -> Quantized:
        x = without_padding(x, is_padding)
        return quantize(x, self.spec, scale, zero_point, shard=self.shard, gather=self._gather)
