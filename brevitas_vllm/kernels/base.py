"""The interfaces that matmul kernels and rotation kernels implement."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from ..numerics.invariance import wants_invariance
from ..numerics.specs import ActivationSpec, IntFormat, Rotation, WeightSpec
from ..numerics.tensors import PackedWeight, Quantized
from ..utils.lean_module import LeanModule

# Tiles and kernels are chosen by the number of tokens. These are the size classes' upper ends; the
# last class also covers any larger batch.
SIZE_CLASSES = 16, 64, 2048


def size_class(tokens: int) -> int:
    return sum(tokens > most for most in SIZE_CLASSES[:-1])


class Kernel(LeanModule, ABC):
    """Multiplies by one weight matrix, of which it keeps one packed copy in its own layout."""

    name: ClassVar[str]
    # Used only if the user names it.
    opt_in: ClassVar[bool] = False
    # Whether the kernel multiplies the input's codes, and so needs no dequantized values.
    takes_codes: ClassVar[bool] = False
    # Whether it can use the packed weight as it comes, and so share it with another such kernel.
    keeps_layout: ClassVar[bool] = False

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__()
        # If so, a token's output must have the same bits in every batch.
        self.batch_invariant = wants_invariance()

    @staticmethod
    @abstractmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        """Whether this kernel serves that scheme, shard, dtype and device."""

    @abstractmethod
    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        """Maps [tokens, in_features] to [tokens, out_features].

        `x` is `Quantized` if the layer has an input spec.
        """


@dataclass(frozen=True)
class Routing:
    """Which expert gets which pair of a token and one of its choices, in int32 tensors.

    The last three are laid out as by vLLM's `moe_align_block_size`, so that its kernels take them.
    """

    experts: int  # on this rank
    block: int
    expert_of_pair: Tensor  # `experts` for one that is on another rank
    # Each expert's pairs, padded to whole blocks of slots with the number of pairs.
    sorted_pairs: Tensor
    expert_of_block: Tensor
    used_slots: Tensor

    @property
    def pairs(self) -> int:
        return len(self.expert_of_pair)

    @staticmethod
    def block_for(pairs: int, experts: int) -> int:
        return SIZE_CLASSES[pairs > SIZE_CLASSES[0] * experts]


class GroupedKernel(Kernel):
    """A kernel whose weight can also be several experts' matrices, stacked along dimension 0."""

    @abstractmethod
    def forward(
        self, x: Tensor | Quantized, bias: Tensor | None, routing: Routing | None = None
    ) -> Tensor:
        """With a `routing`, `x` has a row for each token or for each pair.

        It takes no bias then, and the output has a row for each pair. Those of other ranks'
        experts hold anything.
        """


class Grouping(NamedTuple):
    """How a `GroupedKernel` will be called."""

    experts: int
    top_k: int  # pairs for each row of the input


class KernelFamily(Kernel):
    """One name for several kernels of another library, which compete with ours on speed."""

    @staticmethod
    @abstractmethod
    def variants(
        weight: PackedWeight, input_spec: ActivationSpec | None, grouping: Grouping | None
    ) -> list[type[Kernel]]:
        """Those that serve this layer. Each has the family's `name`."""

    @classmethod
    def supports(cls, weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return bool(cls.variants(weight, input_spec, None))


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
