"""The vLLM attention back end for layers whose softmax is quantized."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)

from ...kernels.attention import AttentionKernel, AttentionShape, PagedBatch
from ...kernels.choice import choose_attention
from .quantizers import AttentionQuantizers

# By the exponent bias of e4m3. The kernels look each byte up, so a device need not have the dtype.
_FP8 = {7: torch.float8_e4m3fn, 8: torch.float8_e4m3fnuz}


class SoftmaxBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["SoftmaxAttention"]:
        return SoftmaxAttention

    @staticmethod
    def get_builder_cls() -> type["CommonMetadataBuilder"]:
        return CommonMetadataBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[int | MultipleOf]:
        return [MultipleOf(16)]


class CommonMetadataBuilder(AttentionMetadataBuilder[CommonAttentionMetadata]):
    """It claims no support for CUDA graphs, so vLLM captures only the pieces around attention."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(  # type: ignore[override]
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


def _fp8_of(quantizer: Any) -> torch.dtype:
    return _FP8[quantizer.spec.element.exponent_bias]


class SoftmaxAttention(AttentionImpl[Any]):
    kernel: AttentionKernel

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        *_: Any,
        **__: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self._window = sliding_window

    def prepare(self, quantizers: AttentionQuantizers) -> None:
        """Call this whenever the scales have changed, since the tables depend on them."""
        dtype, device = quantizers.placement.dtype, quantizers.placement.device
        sizes = self.num_heads, self.num_kv_heads, self.head_size, self._window
        shape = AttentionShape(*sizes, dtype, device, quantizers.cached_as_codes)
        self.kernel = choose_attention(shape, quantizers.of["softmax"].fake_quantize)
        self._cached: list[Any] = [quantizers.of["key"], quantizers.of["value"]]
        self._decoded = None
        if quantizers.cached_as_codes:
            every_byte = torch.arange(256, device=device).to(torch.uint8)
            tables = [every_byte.view(_fp8_of(x)).to(dtype) * x.input_scale for x in self._cached]
            self._decoded = torch.stack(tables)

    def _entries(self, key: Tensor, value: Tensor) -> Tensor:
        if self._decoded is None:
            return torch.cat([key, value], -1)
        halves = []
        for x, own in zip((key, value), self._cached, strict=True):
            largest = torch.finfo(_fp8_of(own)).max
            codes = (x.float() / own.input_scale).clamp(-largest, largest)
            halves.append(codes.to(_fp8_of(own)).view(torch.uint8))
        return torch.cat(halves, -1)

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
        output.zero_()
        if (step := attn_metadata) is None:  # a profiling run
            return output
        # Padding has the slot -1. It goes to block 0, which vLLM gives to no request.
        slots, size = step.slot_mapping[: len(key)].clamp_min(0), kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = self._entries(key, value)[: len(slots)]
        requests = step.query_start_loc[: step.num_reqs + 1], step.seq_lens[: step.num_reqs]
        batch = PagedBatch(
            kv_cache, step.block_table_tensor, *requests, step.max_query_len, self._decoded
        )
        self.kernel(query, batch, output)
        return output
