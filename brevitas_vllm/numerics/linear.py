"""One whole linear layer, computed from its stored tensors exactly as Brevitas computes it."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import linear

from ..sharding import Shard
from .activations import quantize
from .specs import Scheme, WeightSpec
from .tensors import PackedWeight, Quantized


@dataclass(frozen=True)
class Evaluation:
    """One call of a layer: its output, and the fake-quantized operands that were multiplied."""

    output: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    quantized: Quantized | None


def packed_weight(spec: WeightSpec, tensors: Mapping[str, Tensor], shard: Shard) -> PackedWeight:
    zero_point = tensors.get("weight_zero_point")
    return PackedWeight(spec, tensors["weight_packed"], tensors["weight_scale"], zero_point, shard)


@dataclass(frozen=True)
class StoredLinear:
    """`tensors` are named by their suffixes in the checkpoint."""

    scheme: Scheme
    columns: int
    tensors: Mapping[str, Tensor]

    def __call__(self, x: Tensor) -> Evaluation:
        """Evaluate [tokens, columns] on the device of `x`."""
        tensors = {suffix: tensor.to(x.device) for suffix, tensor in self.tensors.items()}
        quantized = None
        if spec := self.scheme.input:
            quantized = quantize(
                x, spec, tensors.get("input_scale"), tensors.get("input_zero_point")
            )
            x = quantized.dequantize()
        if self.scheme.weight:
            weight = packed_weight(self.scheme.weight, tensors, Shard(self.columns)).decode()
        else:
            weight = tensors["weight"]
        bias = tensors.get("bias")
        return Evaluation(linear(x, weight, bias), x, weight, bias, quantized)
