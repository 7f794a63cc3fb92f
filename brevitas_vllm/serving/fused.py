"""An engine layer at run time: each member with its own quantizer and scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..kernels import choose_kernel
from ..kernels.base import values_of
from ..numerics.activations import Gather, quantize
from ..numerics.linear import packed_weight
from ..numerics.specs import InputSpec
from ..numerics.tensors import Quantized
from ..sharding import Shard
from .loading import Member


class InputQuantizer(nn.Module):
    scale: Tensor | None
    zero_point: Tensor | None

    def __init__(
        self, spec: InputSpec, extras: Mapping[str, Tensor], shard: Shard, gather: Gather
    ) -> None:
        super().__init__()
        self.spec, self.shard, self.gather = spec, shard, gather
        self.register_buffer("scale", extras.get("input_scale"), persistent=False)
        self.register_buffer("zero_point", extras.get("input_zero_point"), persistent=False)

    def forward(self, x: Tensor) -> Quantized:
        return quantize(
            x, self.spec, self.scale, self.zero_point, shard=self.shard, gather=self.gather
        )


class FloatWeight(nn.Module):
    """Stands where a kernel would, for a member whose weight is not quantized."""

    name = "float"
    values: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", weight, persistent=False)

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        return linear(values_of(x), self.values, bias)


@dataclass(frozen=True)
class Placement:
    """Where a layer of the checkpoint went."""

    name: str
    outputs: slice
    rows: Tensor  # the checkpoint row of each of those outputs


class Part(nn.Module):
    """Neighbouring members with equal schemes and inputs, which one kernel call serves."""

    def __init__(
        self, members: Sequence[Member], quantizer: InputQuantizer | None, shard: Shard
    ) -> None:
        super().__init__()
        self.scheme = members[0].layer.scheme
        self.outputs = slice(members[0].outputs.start, members[-1].outputs.stop)
        self.placements = [
            Placement(member.layer.name, member.outputs, next(iter(member.rows.values())).int())
            for member in members
        ]
        self.quantizer = quantizer
        tensors = {
            suffix: torch.cat([member.tensors[suffix] for member in members])
            for suffix in members[0].tensors
        }
        self.kernel = (
            choose_kernel(packed_weight(self.scheme.weight, tensors, shard), self.scheme.input)
            if self.scheme.weight
            else FloatWeight(tensors["weight"])
        )


def _same_input(a: Member, b: Member) -> bool:
    suffixes = a.layer.extra_shapes()
    return a.layer.scheme.input == b.layer.scheme.input and all(
        torch.equal(a.extras[suffix], b.extras[suffix]) for suffix in suffixes
    )


class FusedLinear(nn.Module):
    def __init__(self, members: Sequence[Member], shard: Shard, gather: Gather) -> None:
        super().__init__()
        self.shard = shard
        runs: list[tuple[list[Member], InputQuantizer | None]] = []
        for member in members:
            spec = member.layer.scheme.input
            if not runs or not _same_input(runs[-1][0][-1], member):
                quantizer = InputQuantizer(spec, member.extras, shard, gather) if spec else None
                runs.append(([member], quantizer))
            elif runs[-1][0][-1].layer.scheme != member.layer.scheme:
                runs.append(([member], runs[-1][1]))
            else:
                runs[-1][0].append(member)
        self.parts = [Part(run, quantizer, shard) for run, quantizer in runs]
        self._registered = nn.ModuleList(self.parts)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """[tokens, this rank's columns] to [tokens, this rank's outputs]."""
        inputs: dict[InputQuantizer | None, Tensor | Quantized] = {None: x}
        outputs: list[Tensor] = []
        for part in self.parts:
            if part.quantizer is not None and part.quantizer not in inputs:
                inputs[part.quantizer] = part.quantizer(x)
            part_bias = None if bias is None else bias[part.outputs]
            outputs.append(part.kernel(inputs[part.quantizer], part_bias))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
