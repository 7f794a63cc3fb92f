"""The loops of a block of experts. A pair is a token and one of its choices.

The grouped matmul calls a layer's own loop on each expert's rows, so it is compiled only once.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..panels import FEW_TOKENS, MatmulArgs
from ..threads import HEADER, Loop
from .memory import call, fetch_add, on_stack, pointer, read_record
from .scalars import read, to_bfloat16
from .target import LANES, compile_loop, inline


class ExpertsArgs(NamedTuple):
    """What a grouped matmul needs besides a `MatmulArgs`. A task is some pairs and some rows."""

    loop: int  # The address of the layer's loop.
    loop_for_few: int
    pads: int  # 1 if a task's tokens are padded as batch invariance needs.
    rows: int  # Of one expert.
    part_rows: int  # Of one task.
    most_pairs: int  # Of one task.
    top_k: int  # The pairs for each row of the input.
    scale_size: int  # The bytes of one of the weight's scales.
    # These are those of a `Routing`.
    pairs: int
    block: int
    sorted_pairs: int
    expert_of_block: int
    used_slots: int
    # Each thread has `room_bytes`, which begin with the layer's `spans`. The last four are offsets.
    room: int
    room_bytes: int
    x_at: int
    scales_at: int
    zero_points_at: int
    out_at: int


class RouteArgs(NamedTuple):
    """Sizes, and addresses of int32 tensors. The last four are those of a `Routing`."""

    pairs: int
    experts: int
    map_size: int
    ids: int
    map: int
    counts: int  # Room for a number for each expert, and one for all other ranks' experts.
    expert_of_pair: int
    sorted_pairs: int
    expert_of_block: int
    used_slots: int


class CombineArgs(NamedTuple):
    tokens: int
    top_k: int
    columns: int
    experts: int
    wide: int  # 1 if `x` and `out` are float32, and 0 if they are bfloat16.
    x: int  # [pairs, columns]
    weights: int  # float32 [pairs]
    expert_of_pair: int
    out: int  # [tokens, columns]


_EXPERTS_BYTES, _MATMUL_FIELDS = 8 * len(ExpertsArgs._fields), len(MatmulArgs._fields)
_RECORD_BYTES = HEADER + 8 * _MATMUL_FIELDS
# The fields of a `MatmulArgs` that differ from task to task.
_ROWS, _PACKED, _SCALE, _ZERO_POINT = map(
    MatmulArgs._fields.index, ("rows", "packed", "scale", "zero_point")
)
_TOKENS, _X, _SPANS, _OUT, _X_SCALE, _X_ZERO_POINT, _PER_TOKEN = map(
    MatmulArgs._fields.index,
    ("tokens", "x", "spans", "out", "x_scale", "x_zero_point", "per_token"),
)
# The weighted sum takes this many columns at a time.
_SUMS = 1024
_SUMS_BYTES = 4 * _SUMS


@inline
def _copy(target: int, source: int, size: int) -> None:
    for i in range(size >> 1):
        pointer(target, np.uint16)[i] = pointer(source, np.uint16)[i]


@inline
def _count_pairs(job: ExpertsArgs, slot: int, used: int) -> int:
    """How many slots from this one on have pairs of its expert, up to the most for one task."""
    pairs, experts = pointer(job.sorted_pairs, np.int32), pointer(job.expert_of_block, np.int32)
    stop, limit = slot, min(used, slot + job.most_pairs)
    while (
        stop < limit
        and pairs[stop] < job.pairs
        and experts[stop // job.block] == experts[slot // job.block]
    ):
        stop += 1
    return stop - slot


@inline
def _run_task(address: int, room: int, slot: int, count: int, start: int) -> None:
    """Multiplies `count` pairs from `slot` on by one part of their expert's rows, from `start`."""
    job, shared = read_record(address, ExpertsArgs), address + _EXPERTS_BYTES
    layer, pairs = read_record(shared, MatmulArgs), pointer(job.sorted_pairs + 4 * slot, np.int32)
    size, scale_size = 2 << layer.wide, 2 << layer.wide_scale
    tokens = max(count + count % 2, FEW_TOKENS + 2) if job.pads else count
    x, scales, zero_points = room + job.x_at, room + job.scales_at, room + job.zero_points_at
    for token in range(tokens):
        row, length = pairs[min(token, count - 1)] // job.top_k, layer.columns * size
        _copy(x + token * length, layer.x + row * length, length)
        row *= layer.per_token
        if layer.x_scale:
            _copy(scales + token * scale_size, layer.x_scale + row * scale_size, scale_size)
        if layer.x_zero_point:
            _copy(zero_points + token * size, layer.x_zero_point + row * size, size)

    # An expert may begin or end inside a panel, and the loop takes only whole panels.
    first = pointer(job.expert_of_block, np.int32)[slot // job.block] * job.rows + start
    height, top = min(job.part_rows, job.rows - start), first - first % LANES
    rows = min(-(-(first + height) // LANES) * LANES, layer.rows) - top
    record = on_stack(_RECORD_BYTES)
    for i in range(HEADER // 8):
        pointer(record, np.int64)[i] = i == 0
    _copy(record + HEADER, shared, 8 * _MATMUL_FIELDS)
    own, skipped = pointer(record + HEADER, np.int64), top * layer.groups * job.scale_size
    own[_ROWS], own[_TOKENS], own[_PER_TOKEN] = rows, tokens, 1
    own[_PACKED] += top * layer.columns * layer.bits >> 3
    own[_SCALE] += skipped
    own[_ZERO_POINT] += skipped if layer.zero_point else 0
    own[_X], own[_SPANS], own[_OUT] = x, room, room + job.out_at
    own[_X_SCALE], own[_X_ZERO_POINT] = scales, zero_points if layer.x_zero_point else 0
    call(job.loop if tokens > FEW_TOKENS else job.loop_for_few, (record,))

    for token in range(count):
        result = room + job.out_at + (token * rows + first - top) * size
        _copy(layer.out + (pairs[token] * job.rows + start) * size, result, height * size)


@cache
def experts_loop() -> Loop:
    """A `MatmulArgs` follows its `ExpertsArgs`. Each thread does whole tasks, in its own room."""

    def multiply_experts(address: int) -> None:
        job, taken = read_record(address + HEADER, ExpertsArgs), pointer(address + 8, np.int64)
        room = job.room + fetch_add(pointer(address + 16, np.int64), 1) * job.room_bytes
        used = pointer(job.used_slots, np.int32)[0]
        slot, task, mine = 0, 0, fetch_add(taken, 1)
        while slot < used:
            count = _count_pairs(job, slot, used)
            for start in range(0, job.rows if count else 0, job.part_rows):
                if task == mine:
                    _run_task(address + HEADER, room, slot, count, start)
                    mine = fetch_add(taken, 1)
                task += 1
            slot += max(count, 1)

    return compile_loop(multiply_experts, "experts")


@cache
def route_loop() -> Loop:
    """Sorts the pairs by counting them, into blocks of one slot."""

    def route(address: int) -> None:
        job = read_record(address + HEADER, RouteArgs)
        local, next_slot = pointer(job.expert_of_pair, np.int32), pointer(job.counts, np.int32)
        for expert in range(job.experts + 1):
            next_slot[expert] = 0
        for pair in range(job.pairs):
            entry = pointer(job.ids, np.int32)[pair] + 1
            is_known = 0 <= entry < job.map_size
            local[pair] = pointer(job.map, np.int32)[entry] if is_known else job.experts
            next_slot[local[pair]] += 1
        total = 0
        for expert in range(job.experts + 1):
            count, next_slot[expert] = next_slot[expert], total
            total += count
        # The pairs of other ranks' experts come last, and count as unused.
        pointer(job.used_slots, np.int32)[0] = next_slot[job.experts]
        for pair in range(job.pairs):
            slot = next_slot[local[pair]]
            next_slot[local[pair]] += 1
            pointer(job.sorted_pairs, np.int32)[slot] = pair
            pointer(job.expert_of_block, np.int32)[slot] = local[pair]

    return compile_loop(route, "route")


@cache
def combine_loop() -> Loop:
    """Adds up each token's weighted pairs in float32, without those of other ranks' experts."""

    def combine(address: int) -> None:
        job, taken = read_record(address + HEADER, CombineArgs), pointer(address + 8, np.int64)
        sums, token = pointer(on_stack(_SUMS_BYTES), np.float32), fetch_add(taken, 1)
        while token < job.tokens:
            for start in range(0, job.columns, _SUMS):
                count, at = min(_SUMS, job.columns - start), token * job.columns + start
                for i in range(count):
                    sums[i] = 0
                for pair in range(token * job.top_k, (token + 1) * job.top_k):
                    is_own = pointer(job.expert_of_pair, np.int32)[pair] < job.experts
                    weight = pointer(job.weights, np.float32)[pair]
                    for i in range(count if is_own else 0):
                        sums[i] += read(job.x, pair * job.columns + start + i, job.wide) * weight
                for i in range(count if job.wide else 0):
                    pointer(job.out, np.float32)[at + i] = sums[i]
                for i in range(0 if job.wide else count):
                    pointer(job.out, np.uint16)[at + i] = to_bfloat16(sums[i])
            token = fetch_add(taken, 1)

    return compile_loop(combine, "combine")
