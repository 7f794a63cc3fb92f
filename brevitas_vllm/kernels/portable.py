"""The kernel that serves every scheme on every device, in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..numerics.specs import InputSpec
from ..numerics.tensors import PackedWeight, Quantized
from .base import Kernel, values_of

# Weights decoded at a time: a CPU wants them in its cache, an accelerator wants few launches.
_CPU_TILE = 1 << 19
_ACCELERATOR_TILE = 1 << 25


class Portable(Kernel):
    """Decodes a tile of rows, multiplies in float, and lets the tile go."""

    name = "portable"
    packed: Tensor
    scale: Tensor
    zero_point: Tensor | None

    def __init__(self, weight: PackedWeight, input_spec: InputSpec | None) -> None:
        super().__init__(weight, input_spec)
        self._spec, self._shard = weight.spec, weight.shard
        for name in ("packed", "scale", "zero_point"):
            self.register_buffer(name, getattr(weight, name), persistent=False)
        # Puts the table of codes on the device now, as a CUDA graph could not capture that copy.
        weight.rows(slice(1)).unpack()

    @staticmethod
    def supports(weight: PackedWeight, input_spec: InputSpec | None) -> bool:
        return True

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        values = values_of(x)
        weight = PackedWeight(self._spec, self.packed, self.scale, self.zero_point, self._shard)
        height = max(1, (_CPU_TILE if values.is_cpu else _ACCELERATOR_TILE) // self._shard.size)
        tiles = (slice(top, top + height) for top in range(0, len(self.packed), height))
        outputs = [
            linear(values, weight.rows(rows).decode(), None if bias is None else bias[rows])
            for rows in tiles
        ]
        return torch.cat(outputs, dim=1)
