"""Paged attention with a quantized softmax, which none of vLLM's back ends has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar

import torch
from torch import Tensor

from ..numerics.attention import QuantizeSoftmax, attend, latest_keys
from ..numerics.invariance import wants_invariance
from ..numerics.softmax_bound import softmax_bound

_PROBE_BLOCK_SIZE = 16
# For each request, its new tokens and its length: a prompt, a later chunk, and a decoded token.
_PROBE_REQUESTS = (5, 5), (19, 70), (1, 41)


@dataclass(frozen=True)
class PagedBatch:
    """A step's requests and the KV cache, with the names of vLLM's metadata."""

    kv_cache: Tensor  # [blocks, KV heads, tokens in a block, key then value], with any strides
    block_table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor
    max_query_len: int
    # For a cache of one-byte codes: [2, 256], the key and the value that each byte stands for.
    decoded: Tensor | None = None

    def history(self, request: int, start: int, stop: int) -> Sequence[Tensor]:
        """A request's keys and values at these positions, each as [heads, tokens, head size]."""
        at, size = torch.arange(start, stop, device=self.kv_cache.device), self.kv_cache.shape[2]
        entries = self.kv_cache[self.block_table[request, at // size], :, at % size]
        halves = entries.transpose(0, 1).chunk(2, -1)
        if self.decoded is None:
            return halves
        return [table[codes.int()] for table, codes in zip(self.decoded, halves, strict=True)]


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    sliding_window: int | None
    dtype: torch.dtype
    device: torch.device
    caches_codes: bool


class AttentionKernel(ABC):
    name: ClassVar[str]

    def __init__(self, shape: AttentionShape, softmax: QuantizeSoftmax) -> None:
        self.shape, self.softmax = shape, softmax

    @staticmethod
    @abstractmethod
    def supports(shape: AttentionShape) -> bool: ...

    @abstractmethod
    def __call__(self, query: Tensor, batch: PagedBatch, output: Tensor) -> None:
        """`query` has been scaled. It and `output` are [tokens, heads, head size]."""

    def requests(self, query: Tensor, batch: PagedBatch) -> list[tuple[slice, list[Tensor]]]:
        """Each request's rows, with the query, key, value and mask that `attend` takes for it."""
        found, window = [], self.shape.sliding_window
        spans = zip(pairwise(batch.query_start_loc.tolist()), batch.seq_lens.tolist(), strict=False)
        for request, ((first, last), length) in enumerate(spans):
            if 0 < last - first <= length:
                # vLLM has freed the blocks before the window, and they may hold anything.
                start = max(0, length - (last - first) + 1 - (window or length))
                count = length - start
                positions = torch.arange(count - (last - first), count, device=query.device)
                operands = query[first:last].transpose(0, 1), *batch.history(request, start, length)
                visible = latest_keys(positions, window or count, count)
                found.append((slice(first, last), [*operands, visible]))
        return found


class PortableAttention(AttentionKernel):
    name = "portable"

    @staticmethod
    def supports(shape: AttentionShape) -> bool:
        return True

    def __call__(self, query: Tensor, batch: PagedBatch, output: Tensor) -> None:
        for rows, (queries, key, value, visible) in self.requests(query, batch):
            if not wants_invariance():
                output[rows] = attend(queries, key, value, visible, self.softmax).transpose(0, 1)
                continue
            # Alone and with just its own keys, a query has the same shapes in every batch.
            for at, seen in enumerate(visible):
                own = queries[:, at : at + 1].contiguous(), key[:, seen], value[:, seen]
                output[rows.start + at] = attend(*own, seen[None, seen], self.softmax)[:, 0]


def sample_batch(
    shape: AttentionShape, requests: Sequence[tuple[int, int]] = _PROBE_REQUESTS
) -> tuple[Tensor, PagedBatch]:
    """Queries, and a cache whose blocks are in random order."""
    generator, cpu = torch.Generator().manual_seed(shape.head_size), torch.device("cpu")

    def noise(*sizes: int) -> Tensor:
        values = torch.randn(sizes, generator=generator, device=cpu, dtype=torch.float32)
        return values.to(shape.device, shape.dtype)

    def integers(values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=shape.device)

    counts, lengths = zip(*requests, strict=True)
    blocks = len(lengths) * -(-max(lengths) // _PROBE_BLOCK_SIZE)
    sizes = blocks, shape.kv_heads, _PROBE_BLOCK_SIZE, 2 * shape.head_size
    codes = torch.randint(256, sizes, generator=generator, device=cpu, dtype=torch.uint8)
    batch = PagedBatch(
        codes.to(shape.device) if shape.caches_codes else noise(*sizes),
        integers(torch.randperm(blocks, generator=generator, device=cpu)).view(len(lengths), -1),
        integers(list(accumulate(counts, initial=0))),
        integers(lengths),
        max(counts),
        noise(2, 256) if shape.caches_codes else None,
    )
    return noise(sum(counts), shape.heads, shape.head_size) * (2 * shape.head_size**-0.5), batch


def attention_fault(kernel: AttentionKernel, query: Tensor, batch: PagedBatch) -> str | None:
    output = torch.full_like(query, torch.nan)
    kernel(query, batch, output)
    for rows, (queries, key, value, visible) in kernel.requests(query, batch):
        expected, allowed = softmax_bound(queries, key, value, visible, kernel.softmax)
        if wrong := int((~((output[rows].transpose(0, 1) - expected).abs() <= allowed)).sum()):
            return f"{wrong} outputs are not those that the softmax's codes give"
    return None
