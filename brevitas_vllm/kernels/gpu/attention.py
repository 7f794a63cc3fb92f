"""Paged attention with a quantized softmax, in Triton."""

import torch
from torch import Tensor

from ...numerics.attention import QuantizeSoftmax
from ..attention import AttentionKernel, AttentionShape, PagedBatch
from . import launch as gpu

_BLOCK_ROWS, _WIDEST_HEAD = 16, 256
# With 32 keys, a head of 128 spills registers on sm_90. A wider one needs the shared memory.
_BLOCK_KEYS, _BLOCK_KEYS_IF_WIDE = 64, 32


class TritonAttention(AttentionKernel):
    name = "triton_attention"

    def __init__(self, shape: AttentionShape, softmax: QuantizeSoftmax) -> None:
        super().__init__(shape, softmax)
        # The quantizer runs once on every probability that 16 bits have, which is those up to 1.
        one = torch.ones((), dtype=shape.dtype, device="cpu").view(torch.int16)
        bits = torch.arange(int(one) + 1, dtype=torch.int16, device=shape.device)
        self.lookup = softmax(bits.view(shape.dtype)[None, None]).flatten().view(torch.int16)

    @staticmethod
    def supports(shape: AttentionShape) -> bool:
        fits = shape.dtype.itemsize == 2 and shape.head_size <= _WIDEST_HEAD
        return fits and gpu.runs_on(shape.device)

    def __call__(self, query: Tensor, batch: PagedBatch, output: Tensor) -> None:
        shape, cache, decoded = self.shape, batch.kv_cache, batch.decoded
        assert cache.stride(3) == 1
        assert output.is_contiguous()
        group = shape.heads // shape.kv_heads
        arguments = {
            "query_at": gpu.aligned(query).view(torch.int16),
            "cache_at": cache.view(torch.int16) if decoded is None else cache,
            "decoded_at": None if decoded is None else decoded.view(torch.int16),
            "lookup_at": self.lookup,
            "block_table_at": batch.block_table,
            "starts_at": batch.query_start_loc,
            "lengths_at": batch.seq_lens,
            "out_at": output.view(torch.int16),
            "table_pitch": batch.block_table.stride(0),
            **dict(zip(("block_pitch", "head_pitch", "token_pitch"), cache.stride(), strict=False)),
            "page_size": cache.shape[2],
            "one": len(self.lookup) - 1,
            "heads": shape.heads,
            "group": group,
            "head_size": shape.head_size,
            "window": shape.sliding_window,
            "is_bfloat16": shape.dtype == torch.bfloat16,
            "block_rows": _BLOCK_ROWS,
            "block_keys": _BLOCK_KEYS if shape.head_size <= 128 else _BLOCK_KEYS_IF_WIDE,
            "block_size": max(gpu.power_of_two(shape.head_size), 16),
        }
        tiles, requests = (
            gpu.ceil_div(batch.max_query_len * group, _BLOCK_ROWS),
            len(batch.seq_lens),
        )
        gpu.launch("attention", (tiles, requests, shape.kv_heads), arguments)
