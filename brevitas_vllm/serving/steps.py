"""The steps that a rank takes before and after a kernel."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..numerics.activations import Gather, quantize
from ..numerics.specs import ActivationSpec, Rotation, Scheme, Transform
from ..numerics.tensors import Quantized
from ..numerics.transforms import needs_whole_row, transform, widths
from ..sharding import Shard


class Step(nn.Module):
    """Members of a fused layer share a step if `equals` says that it computes the same."""

    def __init__(self, spec: object, **tensors: Tensor | None) -> None:
        super().__init__()
        self._identity = type(self), spec
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def equals(self, other: "Step") -> bool:
        return self._identity == other._identity and all(
            map(torch.equal, self.buffers(), other.buffers())
        )


class GatherRow(Step):
    def __init__(self, gather: Gather) -> None:
        super().__init__(None)
        self._gather = gather

    def forward(self, x: Tensor) -> Tensor:
        return self._gather(x.contiguous())


class Transformation(Step):
    tensor: Tensor

    def __init__(self, spec: Transform, tensor: Tensor, result: Shard) -> None:
        super().__init__(spec, tensor=tensor)
        self._spec, self.result = spec, result

    def forward(self, x: Tensor) -> Tensor:
        return transform(x, self._spec, self.tensor)


class Quantizer(Step):
    """Takes this rank's columns, or the whole row if the rank has gathered it already."""

    scale: Tensor | None
    zero_point: Tensor | None

    def __init__(
        self,
        spec: ActivationSpec,
        side: str,
        extras: Mapping[str, Tensor],
        shard: Shard,
        gather: Gather,
    ) -> None:
        scale, zero_point = extras.get(f"{side}_scale"), extras.get(f"{side}_zero_point")
        super().__init__(spec, scale=scale, zero_point=zero_point)
        self._spec, self.shard, self._gather = spec, shard, gather

    def forward(self, x: Tensor) -> Quantized:
        arguments = x, self._spec, self.scale, self.zero_point
        if x.shape[1] != self.shard.size:
            return quantize(*arguments).take(self.shard)
        return quantize(*arguments, shard=self.shard, gather=self._gather)


def own_columns(x: Tensor, shard: Shard) -> Tensor:
    return x if x.shape[1] == shard.size else x[:, shard.columns]


def input_steps(
    scheme: Scheme, extras: Mapping[str, Tensor], shard: Shard, gather: Gather
) -> list[Step]:
    """From the engine's input to the kernel's. At most one of these steps communicates."""
    whole = needs_whole_row(scheme.transforms, shard)
    steps: list[Step] = [GatherRow(gather)] if whole else []
    sizes = widths(shard.width, scheme.transforms)
    for index, spec in enumerate(scheme.transforms):
        tensor = extras[f"transform_{index}"]
        if not whole and not isinstance(spec, Rotation):
            tensor = tensor[shard.resized(sizes[index]).columns].clone()
        steps.append(Transformation(spec, tensor, shard.resized(sizes[index + 1])))
    if scheme.input:
        steps.append(Quantizer(scheme.input, "input", extras, shard.resized(sizes[-1]), gather))
    return steps
