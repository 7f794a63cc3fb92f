"""One layer of the checkpoint, as a rank holds it.

vLLM fuses layers: its `qkv_proj` holds three logical layers, and each may have its own scheme. A
layer that is not fused, such as `o_proj`, holds one, and goes through the same code.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from ...checkpoint.schema import Layer
from ...numerics.packing import slice_packed
from ...numerics.sharding import Shard


@dataclass(frozen=True)
class OutputSlice:
    """Where a logical layer lies among the outputs that this rank computes for the fused layer."""

    name: str
    outputs: slice
    # For each of those outputs, its index among the layer's output features in the checkpoint.
    # The padding at the end of a vocabulary has none.
    out_indices: Tensor


@dataclass
class LogicalLayer:
    layer: Layer
    output_slice: OutputSlice
    # This rank's part of each tensor that comes through vLLM's loader, by its suffix.
    tensors: dict[str, Tensor]
    # The tensors from brevitas/extras.safetensors, whole.
    extras: dict[str, Tensor] = field(default_factory=dict)

    @property
    def float_tensor(self) -> Tensor:
        """Any tensor that has the engine's dtype and device."""
        tensors = self.tensors | self.extras
        return tensors["weight_scale" if self.layer.scheme.weight else "weight"]

    def sharded_extras(self, shard: Shard, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This rank's part of the extras that have a column for each input feature."""
        sharded = {}
        if "low_rank_down" in self.extras:
            sharded["low_rank_down"] = self.extras["low_rank_down"][:, shard.columns].clone()
        if "weight_group" in tensors:
            # Groups run along the outputs here, so keep only the groups of this rank's outputs.
            used, index = tensors["weight_group"].unique(return_inverse=True)
            sharded["weight_group"] = index.int()
            for suffix in {"weight_scale", "weight_zero_point"} & self.extras.keys():
                sharded[suffix] = self.extras[suffix][used, shard.columns]
        return sharded


def shard_columns(layer: Layer, suffix: str, tensor: Tensor, shard: Shard) -> Tensor:
    """The part of a stored tensor that goes with a rank's input features."""
    spec, shard = layer.scheme.weight, shard.resized(layer.padded_in_features)
    if suffix == "weight":
        return tensor[:, shard.columns]
    if spec and suffix == "weight_packed":
        return slice_packed(tensor, spec.element.bits, shard.start, shard.stop)
    if spec and suffix in ("weight_scale", "weight_zero_point"):
        return tensor[:, shard.groups(spec.group_size)]
    return tensor
