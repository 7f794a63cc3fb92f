"""What every kernel offers."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from ..numerics.specs import ActivationSpec
from ..numerics.tensors import PackedWeight, Quantized


class Kernel(nn.Module, ABC):
    """Multiplies by one weight matrix, which it keeps packed, once, in a layout of its own."""

    name: ClassVar[str]

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__()

    @staticmethod
    @abstractmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        """Whether this kernel serves that scheme, shard, dtype and device."""

    @abstractmethod
    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        """[tokens, columns] to [tokens, rows]. `x` is `Quantized` if there is an input spec."""


def values_of(x: Tensor | Quantized) -> Tensor:
    return x.dequantize() if isinstance(x, Quantized) else x
