"""Fused activation quantizers, which reproduce Brevitas' codes with lookup tables.

A 16-bit dtype has only 65,536 values, so torch runs Brevitas' own steps on all of them once, on the
device. One table maps a statistic to its scale, and another maps a scaled value to its code.
A fused loop then only divides, adds and rounds as IEEE 754 says, and needs no logarithm.
"""

from abc import ABC, abstractmethod
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from ..numerics.activations import Gather, quantize, scale_of_statistics, to_codes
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
    return scale_of_statistics(_every_value(dtype, device), spec)


class QuantizerKernel(ABC):
    """Quantizes one rank's columns. A static scale is a scalar, or one for each token."""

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
