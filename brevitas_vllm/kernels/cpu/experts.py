"""A block of experts on a CPU: its grouped matmul and the steps around it, in one call each."""

from itertools import accumulate

import torch
from torch import Tensor

from ..base import Routing
from .panels import DTYPES, FEW_TOKENS, MatmulArgs, address, loops, span_room
from .threads import run, threads_for

# A task has at most this many pairs, which limits the room that each thread needs.
_MOST_PAIRS = 256
# The work is split into this many tasks per thread, so that others make up for a slow thread.
_TASKS_PER_THREAD = 4
_CACHE_LINE = 64


def _for_loops(x: Tensor) -> Tensor:
    """The loops read bfloat16 and float32, so any other dtype goes as the latter."""
    return (x if x.dtype is torch.bfloat16 else x.float()).contiguous()


def route(
    topk_ids: Tensor, local_ids: Tensor, experts: int, table: Tensor | None = None
) -> tuple[Routing, list[Tensor]]:
    ids, pairs = topk_ids.int().contiguous(), topk_ids.numel()
    sizes = experts + 1, pairs, pairs, pairs, 1
    counts, *results = local_ids.new_empty(sum(sizes)).split_with_sizes(sizes)
    addresses = map(address, (ids, local_ids, counts, *results))
    run(loops().route_loop(), (pairs, experts, local_ids.shape[0], *addresses))
    gathered = [] if table is None else list(table.index_select(1, results[0])[..., None])
    return Routing(experts, 1, *results), gathered


def combine(outputs: Tensor, topk_weights: Tensor, routing: Routing) -> Tensor:
    (tokens, top_k), (pairs, columns) = topk_weights.shape, outputs.shape
    if not tokens * top_k == pairs == routing.pairs:
        raise ValueError(f"{tokens} x {top_k} weights and {pairs} rows for {routing.pairs} pairs")
    x, weights = _for_loops(outputs), topk_weights.float().contiguous()
    out = x.new_empty(tokens, columns)
    sizes = tokens, top_k, columns, routing.experts, x.dtype is torch.float32
    addresses = map(address, (x, weights, routing.expert_of_pair, out))
    run(loops().combine_loop(), (*sizes, *addresses), threads_for(pairs * columns))
    return out if out.dtype is outputs.dtype else out.to(outputs.dtype)


def multiply_experts(
    weight_fields: tuple[int, ...],
    dots: tuple[str, str],
    routing: Routing,
    x: Tensor,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    is_padded: bool = False,
) -> Tensor:
    """`dots` are for an expert with few pairs and for the others.

    With `is_padded`, each expert's pairs are padded to an even number that is more than a few.
    """
    dtype, x = x.dtype, _for_loops(x)
    scale, zero_point = (None if own is None else _for_loops(own) for own in (scale, zero_point))
    inputs = 0, x.dtype is torch.float32, x.data_ptr(), 0, 0, 0
    is_wide = scale is not None and scale.dtype is torch.float32
    parameters = (
        address(scale),
        is_wide,
        address(zero_point),
        scale is not None and scale.numel() > 1,
    )
    layer = MatmulArgs._make((*weight_fields, *inputs, *parameters))
    pairs, tokens, rows = routing.pairs, x.shape[0], layer.rows // routing.experts
    out = x.new_empty(pairs, rows)
    if not pairs:
        return out.to(dtype)
    if not tokens or pairs % tokens or layer.rows % routing.experts:
        raise ValueError(
            f"{pairs} pairs for {tokens} tokens, {layer.rows} rows for {routing.experts} experts"
        )
    threads, lanes = threads_for(pairs * rows * layer.columns), loops().LANES
    parts = -(-_TASKS_PER_THREAD * threads // min(pairs, routing.experts)) if threads > 1 else 1
    part_rows, most = -(-rows // (parts * lanes)) * lanes, min(pairs, _MOST_PAIRS)
    # The room has the loop's copy of the input, then the task's input, scales, zero-points and
    # output. The last has a panel more, since an expert may begin inside one.
    padded = most + FEW_TOKENS + 1
    sizes = layer.columns, 1, 1, part_rows + lanes
    spans = max(span_room(dot, padded, layer.columns) for dot in dots)
    pieces = spans, *(4 * padded * size for size in sizes)
    *offsets, room_bytes = accumulate(size + -size % _CACHE_LINE for size in pieces)
    room = torch.empty(threads * room_bytes, dtype=torch.uint8, device="cpu")
    for_few, for_many = (loops().matmul_loop(dot).address for dot in dots)
    task = for_many, for_few, is_padded, rows, part_rows, most, pairs // tokens
    slots = map(address, (routing.sorted_pairs, routing.expert_of_block, routing.used_slots))
    fields = loops().ExpertsArgs(
        *(*task, DTYPES[layer.dtype].itemsize, pairs, routing.block, *slots),
        *(room.data_ptr(), room_bytes, *offsets),
    )
    run(loops().experts_loop(), (*fields, *layer._replace(out=out.data_ptr())), threads)
    return out if out.dtype is dtype else out.to(dtype)
