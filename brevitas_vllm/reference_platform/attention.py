"""Paged causal attention on torch's `scaled_dot_product_attention`, a request at a time."""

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
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """As on a GPU, so that even a short request has several blocks. A CPU would get 128."""
        return 16

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class MetadataBuilder(AttentionMetadataBuilder[Any]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The base class implements this but marks it abstract, so it must be overridden."""
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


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
        **features: Any,
    ) -> None:
        asked_for = {
            "a quantized KV cache": kv_cache_dtype not in ("auto", "float16", "bfloat16"),
            "soft-capped attention": bool(logits_soft_cap),
            "attention that is not causal": attn_type != AttentionType.DECODER,
            "a KV cache shared between layers": kv_sharing_target_layer_name is not None,
            **{f"attention with {name}": value is not None for name, value in features.items()},
        }
        if missing := [feature for feature, asked in asked_for.items() if asked]:
            raise NotImplementedError(
                f"The reference platform lacks {', '.join(missing)}; use a platform that has it."
            )
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype = kv_cache_dtype
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self._window = sliding_window

    def _mask(self, queries: int, length: int) -> Tensor:
        """What to add to the logits of a request's last `queries` tokens."""
        behind = torch.arange(length - queries, length)[:, None] - torch.arange(length)
        hidden = (behind < 0) | (behind >= (self._window or length))
        slopes = torch.zeros(1) if self._slopes is None else self._slopes
        return (-slopes[:, None, None] * behind).masked_fill_(hidden, -torch.inf)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        # The cache is [blocks, heads, tokens in a block, key then value].
        block_size = kv_cache.shape[2]
        rows = (attn_metadata.slot_mapping >= 0).nonzero().flatten()
        slots = attn_metadata.slot_mapping[rows]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat([key, value], -1)[rows]

        starts = attn_metadata.query_start_loc.tolist()
        for request, length in enumerate(attn_metadata.seq_lens[: len(starts) - 1].tolist()):
            start, stop = starts[request], starts[request + 1]
            blocks = attn_metadata.block_table_tensor[request, : -(-length // block_size)]
            history = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].float()
            attended = scaled_dot_product_attention(
                query[start:stop].transpose(0, 1)[None].float(),
                history[..., : self.head_size],
                history[..., self.head_size :],
                attn_mask=self._mask(stop - start, length)[None],
                scale=self.scale,
                enable_gqa=True,
            )
            output[start:stop] = attended[0].transpose(0, 1)
        return output
