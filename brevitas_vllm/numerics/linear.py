"""One whole layer, computed from its stored tensors exactly as Brevitas computes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import linear

from .activations import quantize
from .sharding import Shard
from .specs import Scheme, WeightSpec, widths
from .tensors import PackedWeight, Quantized
from .transforms import transform


@dataclass(frozen=True)
class Overrides:
    """The engine's values, to use in place of ours wherever a float step precedes a quantizer.

    Two correct float computations can differ in the last bit, and that can flip a code.
    """

    transformed: Sequence[Tensor] = ()
    output: Tensor | None = None


@dataclass(frozen=True)
class LowRank:
    x: Tensor
    down: Tensor
    up: Tensor


@dataclass(frozen=True)
class Evaluation:
    """What one call of a layer computed at each stage.

    Each field is this layer's own result, also where an override replaced it for the next stage.
    """

    x: Tensor  # the fake-quantized operands
    weight: Tensor
    output: Tensor  # before any output quantizer
    result: Tensor
    bias: Tensor | None = None
    transformed: Sequence[Tensor] = ()  # the input after each transform
    quantized: Quantized | None = None
    low_rank: LowRank | None = None
    quantized_output: Quantized | None = None


def packed_weight(spec: WeightSpec, tensors: Mapping[str, Tensor], shard: Shard) -> PackedWeight:
    row_group = tensors["weight_group"].flatten() if spec.group_dim == 0 else None
    scale, zero_point = tensors["weight_scale"], tensors.get("weight_zero_point")
    return PackedWeight(spec, tensors["weight_packed"], scale, zero_point, shard, row_group)


@dataclass(frozen=True)
class StoredLayer:
    """`tensors` are named by their suffixes in the checkpoint."""

    scheme: Scheme
    in_features: int
    tensors: Mapping[str, Tensor]

    def to(self, device: torch.device) -> "StoredLayer":
        return replace(self, tensors={key: t.to(device) for key, t in self.tensors.items()})

    @cached_property
    def weight(self) -> Tensor:
        if self.scheme.weight is None:
            return self.tensors["weight"]
        shard = Shard(widths(self.in_features, self.scheme.transforms)[-1])
        return packed_weight(self.scheme.weight, self.tensors, shard).decode()

    def _quantize(self, x: Tensor, side: str) -> Quantized | None:
        spec = getattr(self.scheme, side)
        static = self.tensors.get(f"{side}_scale"), self.tensors.get(f"{side}_zero_point")
        return quantize(x, spec, *static) if spec else None

    def __call__(self, x: Tensor, overrides: Overrides | None = None) -> Evaluation:
        """Evaluate [tokens, columns], or an embedding's token ids as [tokens, 1]."""
        if not x.is_floating_point():
            rows = self.weight[x[:, 0]]
            return Evaluation(x, self.weight, rows, rows)
        overrides, tensors, transformed = overrides or Overrides(), self.tensors, []
        for index, spec in enumerate(self.scheme.transforms):
            transformed.append(transform(x, spec, tensors[f"transform_{index}"]))
            x = (overrides.transformed or transformed)[index]
        quantized = self._quantize(x, "input")
        operand = quantized.dequantize() if quantized else x
        bias = tensors["added_bias"][:, 0] if "added_bias" in tensors else tensors.get("bias")
        output, low_rank = linear(operand, self.weight, bias), None
        if self.scheme.low_rank:
            low_rank = LowRank(x, tensors["low_rank_down"], tensors["low_rank_up"])
            output = output + linear(linear(x, low_rank.down), low_rank.up)
        codes = self._quantize(output if overrides.output is None else overrides.output, "output")
        result = codes.dequantize() if codes else output
        return Evaluation(
            operand, self.weight, output, result, bias, transformed, quantized, low_rank, codes
        )
