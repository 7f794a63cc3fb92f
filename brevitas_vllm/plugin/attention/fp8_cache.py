"""vLLM's FP8 KV cache with Brevitas' scales, and the probe that shows where that is exact.

The back end is given fake-quantized keys and values. Dividing them by the scale and rounding to
FP8 gives Brevitas' codes again. But a back end may also round its queries or probabilities to FP8.
What only the probe needs is imported where it runs, so that its loss costs only this cache.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from ...kernels.gpu import storage_sizes
from ...numerics.activations import quantize
from ...numerics.attention import attend, latest_keys
from ...numerics.bounds import bound_from, relative_error
from ...numerics.tensors import Quantized
from ...vllm_compat.contracts.attention import CACHE_SCALES
from .quantizers import AttentionQuantizers, OperandQuantizer

FP8_CACHE = "fp8_e4m3"
# The probe's one request has a prompt, a second chunk that reads the cache, and a decoded token.
_STEPS = (0, 12), (12, 30), (30, 31)
_TOKENS = _STEPS[-1][1]
_BLOCK_SIZE = 16  # vLLM's default


def _code_factor(quantizer: Any) -> float:
    """A platform's FP8 may have another exponent bias. The same bits then mean another number."""
    bias = 8 if current_platform.is_fp8_fnuz() else 7
    return float(2.0 ** (quantizer.spec.element.exponent_bias - bias))


def set_cache_scales(layer: Any, quantizers: AttentionQuantizers) -> None:
    """Back ends read a scale from the device, from the host or as a number."""
    for operand in "key", "value":
        quantizer, (on_device, on_host, as_number) = quantizers.of[operand], CACHE_SCALES[operand]
        assert quantizer.input_scale is not None
        scale = float(quantizer.input_scale) / _code_factor(quantizer)
        on_device.get(layer).fill_(scale)
        on_host.set(torch.tensor(scale, dtype=torch.float32, device="cpu"), layer)
        as_number.set(scale, layer)


def _sample(quantizer: OperandQuantizer, noise: Tensor) -> Quantized:
    """The values reach from the smallest codes to beyond the largest."""
    assert quantizer.spec
    assert quantizer.input_scale is not None
    x = noise.flatten(0, 1) * quantizer.input_scale * (quantizer.spec.element.max_value / 3)
    return quantize(x, quantizer.spec, quantizer.input_scale)


def _cache_spec(layer: Any) -> Any:
    """The back end decides how many tokens a block has, and how it packs their heads."""
    from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

    plain = AttentionSpec(
        block_size=layer.attn_backend.get_preferred_block_size(_BLOCK_SIZE),
        num_kv_heads=layer.num_kv_heads,
        head_size=layer.head_size,
        dtype=torch.uint8,
        kv_quant_mode=get_kv_quant_mode(FP8_CACHE),
    )
    return layer.attn_backend.customize_spec(plain)


def _empty_cache(layer: Any, spec: Any, device: torch.device, storage_bytes: int) -> Tensor:
    """It has the shape and the strides that an engine gives this back end.

    As in an engine, the first block belongs to no request. `storage_bytes` is a minimum.
    """
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
    from vllm.v1.kv_cache_interface import (
        compute_layer_kv_cache_shape_bytes,
        compute_layout_strides,
    )

    blocks = 1 + math.ceil(_TOKENS / spec.block_size)
    layout = get_supported_kv_cache_layouts([layer.attn_backend])[0]
    _, *strides = compute_layout_strides(spec, blocks, 1, layout)
    size = blocks * spec.page_size_bytes
    memory = torch.empty(max(size, storage_bytes), dtype=torch.uint8, device=device)[:size].zero_()
    return memory.as_strided(compute_layer_kv_cache_shape_bytes(spec, blocks), strides)


def _metadata(start: int, stop: int, block_size: int, cache: Tensor) -> Any:
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.kv_cache_interface import get_block_table_width

    def integers(*values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=cache.device)

    # Kernels read the table a whole tile at a time, so it is padded as an engine's is.
    blocks = list(range(1, len(cache)))
    blocks += [0] * (get_block_table_width(len(blocks), block_size) - len(blocks))
    return CommonAttentionMetadata(
        query_start_loc=integers(0, stop - start),
        query_start_loc_cpu=integers(0, stop - start).cpu(),
        seq_lens=integers(stop),
        num_reqs=1,
        num_actual_tokens=stop - start,
        max_query_len=stop - start,
        max_seq_len=stop,
        block_table_tensor=integers(blocks),
        slot_mapping=torch.arange(start, stop, device=cache.device) + block_size,
    )


def _outputs(
    layer: Any, vllm_config: Any, spec: Any, cache: Tensor, *operands: Tensor
) -> Iterator[Tensor]:
    """Calls the back end as vLLM's `Attention` does, which itself needs a model runner."""
    backend = layer.attn_backend
    builder = backend.get_builder_cls()(spec, [layer.layer_name], vllm_config, cache.device)
    for start, stop in _STEPS:
        query, key, value = (x[start:stop] for x in operands)
        common, output = _metadata(start, stop, spec.block_size, cache), torch.empty_like(query)
        if not backend.forward_includes_kv_cache_update:
            layer.impl.do_kv_cache_update(layer, key, value, cache, common.slot_mapping)
        layer.impl.forward(layer, query, key, value, cache, builder.build(0, common), output=output)
        yield output


def _missing(expected: Tensor, held: Tensor) -> int:
    """How many of the expected numbers are not among those held, in any order."""
    numbers, indices = torch.cat([expected, held]).unique(return_inverse=True)
    needed, found = (
        x.bincount(minlength=len(numbers)) for x in indices.tensor_split([len(expected)])
    )
    return int((needed - found).clamp_min(0).sum())


def _fault_in_storage(
    layer: Any, quantizers: AttentionQuantizers, vllm_config: Any, storage_bytes: int
) -> str | None:
    dtype, device = quantizers.placement.dtype, quantizers.placement.device
    generator, tokens, size = torch.Generator().manual_seed(0), _TOKENS, layer.head_size

    def noise(heads: int) -> Tensor:
        values = torch.randn(tokens, heads, size, generator=generator, device="cpu")
        return values.to(device, dtype)

    cached = quantizers.of["key"], quantizers.of["value"]
    samples = [_sample(each, noise(layer.num_kv_heads)) for each in cached]
    key, value = (each.dequantize().view(tokens, -1, size) for each in samples)
    query = noise(layer.num_heads) / (key.float().std() * size**0.5)
    cache = _empty_cache(layer, spec := _cache_spec(layer), device, storage_bytes)
    set_cache_scales(layer, quantizers)
    output = torch.cat(list(_outputs(layer, vllm_config, spec, cache, query, key, value)))

    # Only the back end knows the order within a block. A code in a wrong place shows in the output.
    held = cache.cpu().view(current_platform.fp8_dtype()).float().flatten()
    codes = [
        x.codes.cpu().float() * _code_factor(own) for x, own in zip(samples, cached, strict=True)
    ]
    if wrong := _missing(torch.cat(codes).flatten(), held):
        return f"{wrong} entries of its cache are not Brevitas' codes"
    visible = latest_keys(
        torch.arange(tokens, device="cpu"), layer.sliding_window or tokens, tokens
    )
    heads = [x.cpu().transpose(0, 1) for x in (query, key, value)]
    rounded, precise = (
        attend(heads[0].to(wide), heads[1].to(wide), heads[2].to(wide), visible, None).flatten(0, 1)
        for wide in (torch.float32, torch.float64)
    )
    error = float(relative_error(output.transpose(0, 1).flatten(0, 1), precise).max())
    if not error <= bound_from(rounded.to(dtype), precise):
        return f"its output is {error:.2%} off, as when it rounds queries or probabilities to FP8"
    return None


def cache_fault(layer: Any, quantizers: AttentionQuantizers, vllm_config: Any) -> str | None:
    """`layer` is an `Attention` with an FP8 cache, built only for this.

    The cache's size is not yet known, and on ROCm a large one gets other binaries from Triton.
    """
    sizes = (0, storage_sizes.LARGE_BYTES) if storage_sizes.matter() else (0,)
    faults = (_fault_in_storage(layer, quantizers, vllm_config, size) for size in sizes)
    return next(filter(None, faults), None)
