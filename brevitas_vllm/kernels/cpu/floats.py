"""Loops for what is not quantized, in bfloat16: linear layers, norms, and decoding's attention.

The reference platform uses them where torch's own operators would take most of a step.
"""

import struct
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...numerics.invariance import wants_invariance
from .panels import LARGEST_HEAD, ROW_STEP, address, loops
from .threads import run, threads_for
from .tiles import tile_height

# Above this many tokens, torch's matmul serves: in bfloat16 on a processor with instructions for
# that, and otherwise in float32. Both limits are estimates, and neither has been tuned.
_MOST_TOKENS_BESIDE_BFLOAT16, _MOST_TOKENS = 4, 32
# A larger norm gains little from the loop. vLLM's own code computes it, so the suite checks that.
_MOST_NORM_ROWS, _MOST_NORM_VALUES = 32, 1 << 15


def _is_bfloat16(*tensors: Tensor) -> bool:
    return all(x.dtype is torch.bfloat16 and x.is_cpu for x in tensors)


@cache
def _bits(number: float) -> int:
    """A loop's record holds only integers."""
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


def _by_tiles(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Without instructions for bfloat16, torch is many times faster on tiles in float32."""
    out, x = x.new_empty(len(x), len(weight)), x.float()
    height = tile_height(*weight.shape)
    for top in range(0, len(weight), height):
        rows = slice(top, top + height)
        out[:, rows] = linear(x, weight[rows].float(), None if bias is None else bias[rows].float())
    return out


def _by_loop(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tokens, (rows, columns) = len(x), weight.shape
    out, x = x.new_empty(tokens, rows), x.float().contiguous()
    bias = bias if bias is None else bias.expand(rows).contiguous()
    fields = tokens, rows, columns, x.data_ptr(), weight.data_ptr(), address(bias), out.data_ptr()
    run(loops().float_linear_loop(), fields, threads_for(tokens * rows * columns))
    return out


def float_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear`, with sums in float32. It reads the weight where it lies."""
    # The compiler cannot follow a loop's addresses.
    if torch.compiler.is_compiling():
        return linear(x, weight, bias)
    columns = x.shape[-1]
    fits = weight.shape[1:] == (columns,) and weight.is_contiguous() and x.numel()
    if not (fits and _is_bfloat16(x, weight, weight if bias is None else bias)):
        return linear(x, weight, bias)
    tokens, is_native = x.reshape(-1, columns), loops().HAS_BFLOAT16_DOT
    most = _MOST_TOKENS_BESIDE_BFLOAT16 if is_native else _MOST_TOKENS
    if len(tokens) <= most and columns % ROW_STEP == 0:
        out = _by_loop(tokens, weight, bias)
    else:
        out = linear(tokens, weight, bias) if is_native else _by_tiles(tokens, weight, bias)
    return out.view(*x.shape[:-1], -1)


def choose_float_linear() -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """For one engine. `float_linear` chooses its way by the batch, so it is not batch-invariant."""
    return linear if wants_invariance() else float_linear


def can_normalize(x: Tensor, weight: Tensor | None) -> bool:
    columns = x.shape[-1]
    if weight is None or weight.shape != (columns,):
        return False
    most = min(_MOST_NORM_ROWS * columns, _MOST_NORM_VALUES)
    return 0 < x.numel() <= most and _is_bfloat16(x, weight)


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The norm of `x` plus a residual of the same shape and dtype, and that sum."""
    x, weight, columns = x.contiguous(), weight.contiguous(), x.shape[-1]
    out, total = torch.empty_like(x), x
    if residual is not None:
        residual, total = residual.contiguous(), torch.empty_like(x)
    inputs = x.data_ptr(), address(residual), weight.data_ptr()
    fields = (
        x.numel() // columns,
        columns,
        _bits(epsilon),
        *inputs,
        out.data_ptr(),
        total.data_ptr(),
    )
    run(loops().rms_norm_loop(), fields)
    return out, total


class DecodeBatch(NamedTuple):
    """A step in which each request has one token. All layers that share a block table share it."""

    slots: Tensor
    lengths: Tensor
    block_table: Tensor
    keys: int  # of all requests

    @classmethod
    def of(cls, slots: Tensor, lengths: Tensor, block_table: Tensor) -> "DecodeBatch":
        requests = len(lengths)
        slots, block_table = slots[:requests].long(), block_table[:requests].int()
        return cls(
            slots.contiguous(),
            lengths.int().contiguous(),
            block_table.contiguous(),
            int(lengths.sum()),
        )


def can_attend(query: Tensor, cache: Tensor, batch: DecodeBatch) -> bool:
    """Whether `decode_attention` takes these dtypes and this size of head, with a query each."""
    if not len(query) == len(batch.slots) == len(batch.lengths):
        return False
    size = query.shape[2]
    fits = size % ROW_STEP == 0 and size <= LARGEST_HEAD and cache.shape[3] == 2 * size
    return fits and cache.stride(3) == 1 and _is_bfloat16(query, cache)


def _by_token(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The loop checks no bounds. A token's heads must be adjacent, but the tokens need not be."""
    if x.shape != shape or x.dtype is not torch.bfloat16:
        raise ValueError(f"Attention takes {shape} in bfloat16, not {tuple(x.shape)} in {x.dtype}")
    return x if x.stride()[1:] == (shape[2], 1) else x.contiguous()


def decode_attention(
    query: Tensor,
    new: tuple[Tensor, Tensor] | None,
    cache: Tensor,
    batch: DecodeBatch,
    scale: float,
    window: int | None,
    out: Tensor,
) -> None:
    """Writes the `new` keys and values to the cache, and each request's attention to `out`.

    The cache is [blocks, heads, tokens in a block, key then value], and the other tensors are
    [requests, heads, head size].
    """
    (requests, width), (_, heads, size) = batch.block_table.shape, query.shape
    blocks, kv_heads, block_size, _ = cache.shape
    query = _by_token(query, (requests, heads, size))
    if (
        heads % kv_heads
        or out.shape != query.shape
        or not (out.is_contiguous() and _is_bfloat16(out))
    ):
        raise ValueError(f"Attention of {heads} heads on {kv_heads} cannot fill {out.shape}")
    written = 0, 0, 0, 0
    if new:
        key, value = (_by_token(x, (requests, kv_heads, size)) for x in new)
        written = key.data_ptr(), key.stride(0), value.data_ptr(), value.stride(0)
    fields = (
        *(requests, heads, kv_heads, size, window or 0, _bits(scale)),
        *(query.data_ptr(), query.stride(0), *written, out.data_ptr()),
        *(cache.data_ptr(), blocks, block_size, *cache.stride()[:3]),
        *(batch.slots.data_ptr(), batch.lengths.data_ptr(), batch.block_table.data_ptr(), width),
    )
    run(loops().decode_attention_loop(), fields, threads_for(2 * batch.keys * heads * size))
