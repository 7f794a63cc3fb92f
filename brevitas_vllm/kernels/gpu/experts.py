"""What a block of experts runs around its two matmuls, in one launch each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..base import Routing
from . import launch as gpu

_BLOCK = 1024


def expert_map(local_experts: Sequence[int], num_experts: int, device: torch.device) -> Tensor:
    """Entry `id + 1` is the expert's index on this rank, or else the number of local experts."""
    indices = {expert: index for index, expert in enumerate(local_experts)}
    entries = [indices.get(expert, len(indices)) for expert in range(-1, num_experts)]
    return torch.tensor(entries, dtype=torch.int32, device=device)


def route(
    topk_ids: Tensor, local_ids: Tensor, experts: int, table: Tensor | None = None
) -> tuple[Routing, list[Tensor]]:
    """Sorts the pairs by their local expert. `local_ids` is an `expert_map`.

    Each row of `table` has a value for each local expert, and one more for all other experts. For
    each row, this also returns the pairs' values as [pairs, 1].
    """
    pairs, table_rows = topk_ids.numel(), 0 if table is None else len(table)
    block = Routing.block_for(pairs * experts // (len(local_ids) - 1), experts)
    # The size must not depend on the routing, so it allows for a partly empty block per expert.
    blocks = min(pairs // block + experts, pairs)
    sizes = pairs, blocks * block, blocks, 1
    routing = Routing(experts, block, *(local_ids.new_empty(size) for size in sizes))
    pitch = gpu.ceil_div(pairs, 16) * 16  # so that each row is aligned
    gathered = None if table is None else table.new_empty(table_rows, pitch)
    arguments = {
        "ids_at": gpu.aligned(topk_ids.int()),
        "map_at": local_ids,
        "local_at": routing.expert_of_pair,
        "sorted_at": routing.sorted_pairs,
        "experts_at": routing.expert_of_block,
        "used_at": routing.used_slots,
        "table_at": table,
        "gathered_at": gathered,
        "count": pairs,
        "experts": experts,
        "block_slots": block,
        "scale_pitch": pitch,
        "table_rows": table_rows,
        "bins": max(gpu.power_of_two(experts + 1), 64),
        "block": _BLOCK,
    }
    gpu.launch("route", (experts,), arguments)
    return routing, [] if gathered is None else list(gathered[:, :pairs, None])


def silu_and_mul(x: Tensor) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // 2)
    arguments = {"x_at": gpu.aligned(x), "out_at": out, "columns": out.shape[1], "block": _BLOCK}
    gpu.launch("silu_and_mul", (len(x), gpu.ceil_div(out.shape[1], _BLOCK)), arguments)
    return out


def combine(outputs: Tensor, topk_weights: Tensor, routing: Routing) -> Tensor:
    """From [pairs, columns] to each token's weighted sum."""
    (tokens, top_k), columns = topk_weights.shape, outputs.shape[1]
    out = outputs.new_empty(tokens, columns)
    arguments = {
        "x_at": gpu.aligned(outputs),
        "weights_at": gpu.aligned(topk_weights.float()),
        "local_at": routing.expert_of_pair,
        "out_at": out,
        "columns": columns,
        "experts": routing.experts,
        "top_k": top_k,
        "block": _BLOCK,
    }
    gpu.launch("combine", (tokens, gpu.ceil_div(columns, _BLOCK)), arguments)
    return out
