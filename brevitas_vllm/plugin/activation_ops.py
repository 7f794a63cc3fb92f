"""The steps that a rank takes before and after a kernel."""

import torch
from torch import Tensor, nn

from ..kernels.choice import choose_quantizer, choose_rotation
from ..numerics.activations import Gather
from ..numerics.sharding import Shard
from ..numerics.specs import Rotation, Transform, widths
from ..numerics.tensors import Quantized
from ..numerics.transforms import needs_whole_row
from .shard_loader import LogicalLayer


class ActivationOp(nn.Module):
    """Members of a fused layer share a step if `equals` says that it computes the same."""

    def __init__(self, spec: object, **tensors: Tensor | None) -> None:
        super().__init__()
        self._identity = type(self), spec
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def equals(self, other: "ActivationOp") -> bool:
        return self._identity == other._identity and all(
            map(torch.equal, self.buffers(), other.buffers())
        )


class AllGatherOp(ActivationOp):
    def __init__(self, gather: Gather) -> None:
        super().__init__(None)
        self._gather = gather

    def forward(self, x: Tensor) -> Tensor:
        return self._gather(x.contiguous())


class TransformOp(ActivationOp):
    tensor: Tensor

    def __init__(self, spec: Transform, tensor: Tensor, result: Shard) -> None:
        super().__init__(spec, tensor=tensor)
        self.result = result
        self.kernel = choose_rotation(spec, tensor) if isinstance(spec, Rotation) else None

    def forward(self, x: Tensor) -> Tensor:
        transformed: Tensor = self.kernel(x) if self.kernel else x * self.tensor
        return transformed


class QuantizeOp(ActivationOp):
    """Takes this rank's columns, or with `whole` a row that the rank has gathered already."""

    scale: Tensor | None
    zero_point: Tensor | None

    def __init__(
        self, member: LogicalLayer, side: str, shard: Shard, gather: Gather, *, whole: bool = False
    ) -> None:
        spec, like = member.layer.scheme.activations[side], member.like
        scale, zero_point = (
            member.extras.get(f"{side}_{part}") for part in ("scale", "zero_point")
        )
        super().__init__(spec, scale=scale, zero_point=zero_point)
        self._kept = shard if whole else None
        given = Shard(shard.width) if whole else shard
        self.kernel = choose_quantizer(spec, given, like.dtype, like.device)(spec, given, gather)

    def forward(self, x: Tensor) -> Quantized:
        quantized = self.kernel(x, self.scale, self.zero_point)
        return quantized.take(self._kept) if self._kept else quantized


def own_columns(x: Tensor, shard: Shard) -> Tensor:
    return x if x.shape[1] == shard.size else x[:, shard.columns]


def input_steps(member: LogicalLayer, shard: Shard, gather: Gather) -> list[ActivationOp]:
    """From the engine's input to the kernel's. At most one of these steps communicates."""
    scheme = member.layer.scheme
    whole = needs_whole_row(scheme.transforms, shard)
    steps: list[ActivationOp] = [AllGatherOp(gather)] if whole else []
    sizes = widths(shard.width, scheme.transforms)
    for index, spec in enumerate(scheme.transforms):
        tensor = member.extras[f"transform_{index}"]
        if not whole and not isinstance(spec, Rotation):
            tensor = tensor[shard.resized(sizes[index]).columns].clone()
        steps.append(TransformOp(spec, tensor, shard.resized(sizes[index + 1])))
    if scheme.input:
        steps.append(QuantizeOp(member, "input", shard.resized(sizes[-1]), gather, whole=whole))
    return steps
