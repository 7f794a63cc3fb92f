"""The kernel that serves every scheme on every device, in plain torch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..numerics.invariance import in_equal_batches, served_linear, wants_invariance
from ..numerics.specs import ActivationSpec, Rotation
from ..numerics.tensors import PackedWeight, Quantized
from ..numerics.transforms import rotate
from .base import Kernel, RotationKernel, values_of

# How many weights to decode at a time: few enough for a CPU's cache, and many on an accelerator, to
# save launches.
_CPU_TILE = 1 << 19
_ACCELERATOR_TILE = 1 << 25


class PackedWeightBuffers(nn.Module):
    """A packed weight as buffers, so that it moves and is counted with its layer."""

    def __init__(self, weight: PackedWeight) -> None:
        super().__init__()
        self._spec, self._shard = weight.spec, weight.shard
        for name in ("packed", "scale", "zero_point", "row_group"):
            self.register_buffer(name, getattr(weight, name), persistent=False)
        # Puts the table of codes on the device now, as a CUDA graph could not capture that copy.
        weight.unpack(slice(1))

    def decode(self, rows: slice | Tensor) -> Tensor:
        buffers: dict[str, Any] = self._buffers
        return PackedWeight(self._spec, shard=self._shard, **buffers).decode(rows)


class Portable(Kernel):
    """Decodes one tile of rows at a time and multiplies in float. It keeps no decoded weights."""

    name = "portable"

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        self.held = PackedWeightBuffers(weight)
        height = (_CPU_TILE if weight.packed.is_cpu else _ACCELERATOR_TILE) // weight.shard.size + 1
        self._tiles = [slice(top, top + height) for top in range(0, len(weight.packed), height)]

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        return True

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        values = values_of(x)
        outputs = [
            served_linear(values, self.held.decode(rows), None if bias is None else bias[rows])
            for rows in self._tiles
        ]
        return torch.cat(outputs, dim=1)


class PortableRotation(RotationKernel):
    name = "portable"
    matrix: Tensor

    def __init__(self, spec: Rotation, matrix: Tensor) -> None:
        super().__init__(spec, matrix)
        self.register_buffer("matrix", matrix, persistent=False)

    @staticmethod
    def supports(spec: Rotation, matrix: Tensor) -> bool:
        return True

    def forward(self, x: Tensor) -> Tensor:
        rotated = partial(rotate, spec=self.spec, matrix=self.matrix)
        return in_equal_batches(rotated, x) if wants_invariance() else rotated(x)
