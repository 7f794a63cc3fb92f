"""What a rank does to a layer's input before the matmul: gather it, transform it, quantize it."""

import torch
from torch import Tensor

from ...kernels.choice import choose_quantizer, choose_rotation
from ...numerics.activations import Gather
from ...numerics.sharding import Shard
from ...numerics.specs import Rotation, Scheme, Transform, widths
from ...numerics.tensors import Quantized
from ...numerics.transforms import needs_whole_row
from ...utils.lean_module import LeanModule
from .logical_layer import LogicalLayer
from .padding import padding_mask


class ActivationOp(LeanModule):
    def __init__(self, spec: object, **tensors: Tensor | None) -> None:
        super().__init__()
        self._identity = type(self), spec
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def equals(self, other: "ActivationOp") -> bool:
        """Whether both compute the same, so that the layers in a fused one can share a result."""
        return self._identity == other._identity and all(
            map(torch.equal, self.buffers(), other.buffers())
        )


class AllGatherOp(ActivationOp):
    """Gives a row-parallel layer its whole input, for a rotation that mixes the ranks' parts."""

    def __init__(self, gather: Gather) -> None:
        super().__init__(None)
        self._gather = gather

    def forward(self, x: Tensor) -> Tensor:
        return self._gather(x.contiguous())


class TransformOp(ActivationOp):
    """A rotation or a multiplier. `result_shard` is this rank's part of its result."""

    tensor: Tensor

    def __init__(self, spec: Transform, tensor: Tensor, columns: int, result_shard: Shard) -> None:
        super().__init__(spec, tensor=tensor)
        self.result_shard = result_shard
        self.kernel = choose_rotation(spec, tensor, columns) if isinstance(spec, Rotation) else None

    def forward(self, x: Tensor) -> Tensor:
        transformed: Tensor = self.kernel(x) if self.kernel else x * self.tensor
        return transformed


class QuantizeOp(ActivationOp):
    """The layer's "input" or "output" quantizer. It returns the codes of this rank's features."""

    scale: Tensor | None
    zero_point: Tensor | None

    def __init__(
        self,
        logical: LogicalLayer,
        side: str,
        shard: Shard,
        gather: Gather,
        *,
        gathered: bool = False,
    ) -> None:
        """With `gathered`, it is given all features, because an `AllGatherOp` came before it."""
        spec, sample = logical.layer.scheme.activations[side], logical.float_tensor
        scale, zero_point = (logical.extras.get(f"{side}_{n}") for n in ("scale", "zero_point"))
        super().__init__(spec, scale=scale, zero_point=zero_point)
        self._name, self._result_shard = logical.layer.name, shard if gathered else None
        input_shard = Shard(shard.width) if gathered else shard
        kernel = choose_quantizer(spec, input_shard, sample.dtype, sample.device)
        self.kernel = kernel(spec, input_shard, gather)

    def forward(self, x: Tensor) -> Quantized:
        is_padding = padding_mask(len(x), self._name) if self.kernel.spec.depends_on_batch else None
        scale, zero_point = self._buffers["scale"], self._buffers["zero_point"]
        quantized = self.kernel(x, scale, zero_point, is_padding)
        return quantized.take(self._result_shard) if self._result_shard else quantized


def local_features(x: Tensor, shard: Shard) -> Tensor:
    """This rank's features of `x`, whether or not `x` has been gathered."""
    return x if x.shape[1] == shard.size else x[:, shard.columns]


def input_needs_other_ranks(scheme: Scheme, shard: Shard) -> bool:
    """Whether one of the `input_ops` runs a collective."""
    spec, last = scheme.input, shard.resized(widths(shard.width, scheme.transforms)[-1])
    is_cut = bool(spec and spec.dynamic and last.cuts(spec.group_size))
    return is_cut or needs_whole_row(scheme.transforms, shard)


def transform_ops(logical: LogicalLayer, shard: Shard, gather: Gather) -> list[ActivationOp]:
    """The ops from vLLM's input to the quantizer's."""
    scheme = logical.layer.scheme
    gathered = needs_whole_row(scheme.transforms, shard)
    ops: list[ActivationOp] = [AllGatherOp(gather)] if gathered else []
    sizes = widths(shard.width, scheme.transforms)
    for index, spec in enumerate(scheme.transforms):
        tensor = logical.extras[f"transform_{index}"]
        if not gathered and not isinstance(spec, Rotation):
            tensor = tensor[shard.resized(sizes[index]).columns].clone()
        columns = sizes[index] if gathered else shard.resized(sizes[index]).size
        ops.append(TransformOp(spec, tensor, columns, shard.resized(sizes[index + 1])))
    return ops


def input_ops(logical: LogicalLayer, shard: Shard, gather: Gather) -> list[ActivationOp]:
    """The ops from vLLM's input to the kernel's. At most one of them runs a collective."""
    ops = transform_ops(logical, shard, gather)
    if logical.layer.scheme.input:
        last = shard.resized(logical.layer.padded_in_features)
        gathered = needs_whole_row(logical.layer.scheme.transforms, shard)
        ops.append(QuantizeOp(logical, "input", last, gather, gathered=gathered))
    return ops
