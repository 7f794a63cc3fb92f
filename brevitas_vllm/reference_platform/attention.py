"""Paged causal attention in plain torch, a request at a time, or in one loop while decoding."""

from dataclasses import fields
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from ..kernels.cpu.floats import DecodeBatch, can_attend, decode_attention
from ..numerics.invariance import wants_invariance
from ..vllm_compat.contracts.attention import CACHE_SCALES
from .gaps import lacks

_Ranges = list[tuple[int, int]]
# This many queries attend at a time, which bounds the size of their mask.
_QUERIES_PER_TILE = 256
_PLAIN_CACHES = "auto", "float16", "bfloat16"
# vLLM allocates these caches as bytes.
_FP8_CACHES = {
    **dict.fromkeys(("fp8", "fp8_e4m3"), torch.float8_e4m3fn),
    "fp8_e5m2": torch.float8_e5m2,
}


def _cache_scales(layer: Any) -> list[Tensor]:
    return [on_device.get(layer) for on_device, *_ in CACHE_SCALES.values()]


class ReferenceBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["ReferenceAttention"]:
        return ReferenceAttention

    @staticmethod
    def get_builder_cls() -> type["MetadataBuilder"]:
        return MetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True


def _decode_batch(metadata: CommonAttentionMetadata) -> DecodeBatch | None:
    """None unless the loop may serve the step. It sums in another order than a prompt's step."""
    starts = metadata.query_start_loc.tolist()
    if starts != list(range(len(starts))) or metadata.mm_req_doc_ranges or wants_invariance():
        return None
    lengths = metadata.seq_lens[: len(starts) - 1]
    return DecodeBatch.of(metadata.slot_mapping, lengths, metadata.block_table_tensor)


class MetadataBuilder(AttentionMetadataBuilder[Any]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The base class implements this but marks it abstract, so it must be overridden."""
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Any:
        return self.from_common(common_attn_metadata)

    @staticmethod
    def from_common(common: CommonAttentionMetadata) -> Any:
        """vLLM's chunked attention adds an attribute, for which the common class has no slot."""
        own = {each.name: getattr(common, each.name) for each in fields(common)}
        return SimpleNamespace(**own, decode_batch=_decode_batch(common))


class ReferenceAttention(AttentionImpl[Any]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **features: Any,
    ) -> None:
        asked_for = {
            f"a KV cache in {kv_cache_dtype}": kv_cache_dtype not in (*_PLAIN_CACHES, *_FP8_CACHES),
            "attention that is not causal": attn_type != AttentionType.DECODER,
            **{f"attention with {name}": value is not None for name, value in features.items()},
        }
        if missing := [feature for feature, asked in asked_for.items() if asked]:
            raise lacks(missing)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype, self._fp8 = kv_cache_dtype, _FP8_CACHES.get(kv_cache_dtype)
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self._window, self._soft_cap, self._sinks = sliding_window, logits_soft_cap, sinks
        # vLLM gives such a layer the cache of its target, which has written this step's keys.
        self._shares_cache = kv_sharing_target_layer_name is not None
        self._is_plain = alibi_slopes is None and sinks is None and not logits_soft_cap

    def _entries(self, layer: Any, key: Tensor, value: Tensor) -> Tensor:
        """What the cache holds for these keys and values."""
        if self._fp8 is None:
            return torch.cat([key, value], -1)
        key_scale, value_scale = _cache_scales(layer)
        scaled = torch.cat([key.float() / key_scale, value.float() / value_scale], -1)
        largest = torch.finfo(self._fp8).max
        return scaled.clamp(-largest, largest).to(self._fp8).view(torch.uint8)

    def _keys_and_values(self, layer: Any, entries: Tensor) -> tuple[Tensor, Tensor]:
        numbers = (entries if self._fp8 is None else entries.view(self._fp8)).float()
        key, value = numbers[..., : self.head_size], numbers[..., self.head_size :]
        if self._fp8 is None:
            return key, value
        key_scale, value_scale = _cache_scales(layer)
        return key * key_scale, value * value_scale

    def _mask(self, layer: Any, queries: range, images: _Ranges) -> tuple[slice, Tensor]:
        """The keys that any query at these positions sees, and what to add to their logits."""
        # The tokens of an image also attend to its later ones.
        images = [(a, b) for a, b in images if a < queries.stop and b >= queries.start]
        reach = self._window or queries.stop
        start = min([max(0, queries.start + 1 - reach), *(first for first, _ in images)])
        stop = max([queries.stop, *(last + 1 for _, last in images)])
        keys, own = torch.arange(start, stop), torch.arange(queries.start, queries.stop)[:, None]
        is_far = keys <= own - reach
        hidden = (keys > own) | is_far
        for first, last in images:
            both = (first <= own) & (own <= last) & (first <= keys) & (keys <= last)
            hidden &= ~(both & ~is_far if layer.mm_prefix_clamp_sliding_window else both)
        bias = torch.zeros(1, *hidden.shape)
        bias = bias if self._slopes is None else self._slopes[:, None, None] * (keys - own)
        return slice(start, stop), bias.masked_fill_(hidden, -torch.inf)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """The tensors are [1, heads, tokens, head size]."""
        if not self._soft_cap and self._sinks is None:
            return scaled_dot_product_attention(
                query, key, value, attn_mask=mask, scale=self.scale, enable_gqa=True
            )
        key, value = (x.repeat_interleave(self.num_heads // x.shape[1], 1) for x in (key, value))
        logits = query @ key.mT * self.scale
        if self._soft_cap:
            logits = (logits / self._soft_cap).tanh() * self._soft_cap
        logits = logits + mask
        if self._sinks is not None:
            # A sink is one more key in the softmax, whose value is zero.
            sinks = self._sinks.float()[:, None, None].expand(*logits.shape[:-1], 1)
            logits = torch.cat([logits, sinks], dim=-1)
        return logits.softmax(dim=-1)[..., : key.shape[2]] @ value

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        batch = attn_metadata.decode_batch if self._is_plain else None
        if batch and can_attend(query, kv_cache, batch):
            new = None if self._shares_cache else (key, value)
            decode_attention(query, new, kv_cache, batch, self.scale, self._window, output)
            return output
        # The cache is [blocks, heads, tokens in a block, key then value].
        block_size = kv_cache.shape[2]
        if not self._shares_cache:
            rows = (attn_metadata.slot_mapping >= 0).nonzero().flatten()
            slots, entries = attn_metadata.slot_mapping[rows], self._entries(layer, key, value)
            kv_cache[slots // block_size, :, slots % block_size] = entries[rows].to(kv_cache.dtype)

        images = attn_metadata.mm_req_doc_ranges or {}
        starts = attn_metadata.query_start_loc.tolist()
        # Alone and with just its own keys, a query has the same shapes in every batch.
        tile = 1 if wants_invariance() else _QUERIES_PER_TILE
        for request, length in enumerate(attn_metadata.seq_lens[: len(starts) - 1].tolist()):
            start, stop = starts[request], starts[request + 1]
            blocks = attn_metadata.block_table_tensor[request, : -(-length // block_size)]
            history = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            keys_and_values = self._keys_and_values(layer, history)
            ranges = [(first, min(last, length - 1)) for first, last in images.get(request, [])]
            for first in range(start, stop, tile):
                last = min(first + tile, stop)
                positions = range(first + length - stop, last + length - stop)
                seen, mask = self._mask(layer, positions, ranges)
                queries = query[first:last].transpose(0, 1)[None].float()
                keys, values = (each[:, :, seen] for each in keys_and_values)
                attended = self._attend(queries, keys, values, mask[None])
                output[first:last] = attended[0].transpose(0, 1)
        return output
