"""The interfaces that matmul kernels and rotation kernels implement."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from ..numerics.specs import ActivationSpec, IntFormat, Rotation, WeightSpec
from ..numerics.tensors import PackedWeight, Quantized


class Kernel(nn.Module, ABC):
    """Multiplies by one weight matrix, of which it keeps one packed copy in its own layout."""

    name: ClassVar[str]
    # Used only if the user names it.
    opt_in: ClassVar[bool] = False
    # Whether the kernel multiplies the input's codes, and so needs no dequantized values.
    takes_codes: ClassVar[bool] = False

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__()

    @staticmethod
    @abstractmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        """Whether this kernel serves that scheme, shard, dtype and device."""

    @abstractmethod
    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        """Maps [tokens, in_features] to [tokens, out_features].

        `x` is `Quantized` if the layer has an input spec.
        """


class GroupedKernel(Kernel):
    """A kernel whose weight can also be several experts' matrices, stacked along dimension 0."""

    @abstractmethod
    def forward(
        self, x: Tensor | Quantized, bias: Tensor | None, ends: Tensor | None = None
    ) -> Tensor:
        """Expert `e` gets tokens `ends[e - 1]` to `ends[e]`. Tokens past `ends[-1]` give zeros."""


class RotationKernel(nn.Module, ABC):
    """Rotates [tokens, columns], given the rotation's stored matrix in the model's dtype."""

    name: ClassVar[str]

    def __init__(self, spec: Rotation, matrix: Tensor) -> None:
        super().__init__()
        self.spec = spec

    @staticmethod
    @abstractmethod
    def supports(spec: Rotation, matrix: Tensor) -> bool: ...


def decodes_in_float32(spec: WeightSpec) -> bool:
    """Whether a code takes at most a byte, and shifting its bits gives its value as a float32."""
    element = spec.element
    in_range = isinstance(element, IntFormat) or (
        (1 << element.exponent_bits) - 127 < element.exponent_bias < 127 and not spec.zero_point
    )
    return element.bits <= 8 and spec.group_dim == 1 and in_range


def values_of(x: Tensor | Quantized) -> Tensor:
    return x.dequantize() if isinstance(x, Quantized) else x
