"""What the Triton matmul kernels share: the grid, the split of the columns, and the routing."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...numerics.specs import ActivationSpec
from ...numerics.tensors import PackedWeight
from ..base import GroupedKernel, Routing
from . import launch as gpu
from . import tiles

DTYPES = torch.float32, torch.bfloat16, torch.float16
_ROWS_PER_COUNTER = 32


class TritonMatmul(GroupedKernel):
    program: ClassVar[str]
    table: str  # of tiles
    counters: Tensor

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        self._gpu, self._dtype = tiles.gpu_of(weight.packed.device), weight.scale.dtype
        self._rows, self._columns = len(weight.packed), weight.shard.size
        # These count a tile's finished splits. Each layer has its own, as two streams may run two
        # layers at once.
        count = gpu.ceil_div(self._rows, _ROWS_PER_COUNTER)
        self._keep(counters=weight.packed.new_zeros(count, dtype=torch.int32))

    def _keep(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, None if tensor is None else gpu.aligned(tensor), False)

    def _tile(self, tokens: int, routing: Routing | None, *operands: int) -> tiles.Tile:
        """`operands` are the last arguments of `tiles.fitted`."""
        tile = tiles.tile_for(self.table, routing.block if routing else tokens, self._gpu)
        if routing and tile.block_tokens > routing.block:
            tile = replace(tile, block_tokens=routing.block)
        return tiles.fitted(tile, self._gpu, *operands)

    def _launch(
        self,
        x: Tensor,
        bias: Tensor | None,
        routing: Routing | None,
        tile: tiles.Tile,
        trips: int,
        arguments: dict[str, Any],
    ) -> Tensor:
        tokens, slots = (routing.pairs, len(routing.sorted_pairs)) if routing else (len(x), len(x))
        rows = self._rows // (routing.experts if routing else 1)
        out = x.new_empty(tokens, rows, dtype=self._dtype)
        if not tokens:
            return out
        count = gpu.ceil_div(slots, tile.block_tokens) * gpu.ceil_div(rows, tile.block_rows)
        trips = max(trips, 1)
        # The number of splits follows from the batch, and it changes the order of a float sum.
        keeps_order = self.batch_invariant and x.dtype != torch.int8
        can_split = count <= len(self.counters) and not keeps_order
        each = tiles.trips_per_split(tile, count, trips, self._gpu) if can_split else trips
        splits = gpu.ceil_div(trips, each)
        partials = splits * count * tile.block_tokens * tile.block_rows if splits > 1 else 1
        sums = torch.int32 if x.dtype == torch.int8 else torch.float32
        shared = {
            "x_at": gpu.aligned(x).view(len(x), self._columns),
            # One binary serves with and without a bias, which halves the compilation at load.
            "bias_at": out if bias is None else gpu.aligned(bias),
            "has_bias": int(bias is not None),
            "sorted_at": routing and routing.sorted_pairs,
            "experts_at": routing and routing.expert_of_block,
            "used_at": routing and routing.used_slots,
            "block_slots": routing.block if routing else 1,
            "partials_at": x.new_empty(partials, dtype=sums),
            "counters_at": self.counters,
            "out_at": out,
            "tokens": tokens,
            "slots": slots,
            "rows": rows,
            "columns": self._columns,
            "top_k": tokens // len(x),
            "trips_per_split": each,
        }
        sizes = {name: size for name, size in vars(tile).items() if name != "programs_per_sm"}
        gpu.launch(self.program, (count, splits), shared | sizes | arguments)
        return out
