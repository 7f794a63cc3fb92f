"""Gives vLLM's `Attention` layers their quantizers, their back end and their kind of KV cache.

All three depend on the arguments that a model builds the layer with, which vLLM does not show a
quantization config. So this hooks into their building, in a worker whose checkpoint needs that.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

from ...checkpoint.dtypes import dtype_name
from ...checkpoint.kv_cache import FP8_NAMES, unevaluated_cache
from ...checkpoint.schema import AttentionLayer, Manifest
from ...models.names import block_of
from ...refusals import REFUSALS
from ...utils.patching import set_attributes
from ...vllm_compat.attention_hooks import Build
from ...vllm_compat.layer_names import encode_layer_name
from .cache_choice import add_to_compile_key, choose_cache, log_cache
from .fp8_cache import FP8_CACHE, set_cache_scales
from .quantizers import AttentionQuantizers, Placement, opaque_operands
from .softmax_backend import SoftmaxBackend

_logger = init_logger("vllm.brevitas")
# The arguments of `Attention` that our own back end allows for.
_PLAIN = {
    *("num_heads", "head_size", "head_size_v", "num_kv_heads", "scale", "attn_type", "prefix"),
    *("per_layer_sliding_window", "cache_config", "quant_config", "use_mm_prefix"),
}


def _lacks(layer: AttentionLayer, arguments: Mapping[str, Any]) -> Iterator[str]:
    if arguments.get("kv_sharing_target_layer_name"):
        yield "the KV cache of another layer"
    if arguments.get("attn_type", "decoder") != "decoder":
        yield "no causal mask"
    for size in {arguments["head_size"], arguments.get("head_size_v")} - {None, layer.head_size}:
        yield f"heads of {size}, and not of {layer.head_size}"


def _softmax_lacks(layer: AttentionLayer, arguments: Mapping[str, Any]) -> Iterator[str]:
    config: Any = get_current_vllm_config()
    for name, value in arguments.items():
        if name not in _PLAIN and value is not None and value is not False:
            yield "this model's kind of mask" if name == "attn_backend" else name
    if config.model_config.is_mm_prefix_lm:
        yield "a mask for images"
    parallel, asked = config.parallel_config, config.cache_config.cache_dtype
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        yield "context parallelism"
    if unevaluated_cache(asked, dtype_name(config.model_config.dtype), [layer]):
        yield f"a KV cache in {asked} for these quantizers"


def _forward(layer: Any, query: Tensor, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    if key is None or value is None:
        what = "keys that the model writes into the cache itself"
        raise REFUSALS["vllm-attention"].error(layer.brevitas.layer.name, what=what)
    if torch.compiler.is_compiling():
        operands = opaque_operands(query, key, value, encode_layer_name(layer.layer_name))
    else:
        operands = layer.brevitas(query, key, value)
    return type(layer).forward(layer, *operands, *args, **kwargs)


def _after_loading(layer: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM's own step sets the cache's scales to 1."""
    type(layer).process_weights_after_loading(layer, *args, **kwargs)
    quantizers = layer.brevitas
    if quantizers.softmax_name:
        layer.impl.prepare(quantizers)
        _logger.info_once("The quantized softmax runs on %s.", layer.impl.kernel.name)
    elif quantizers.sets_cache_scales:
        set_cache_scales(layer, quantizers)


def _build_quantized(
    build: Build, layer: Any, own: AttentionLayer, arguments: Mapping[str, Any], checkpoint: Any
) -> None:
    for what in _lacks(own, arguments):
        raise REFUSALS["vllm-attention"].error(own.name, what=what)
    config: Any = get_current_vllm_config()
    placement = Placement(config.model_config.dtype, torch.empty(0).device)
    sizes = arguments["num_heads"], arguments["scale"]
    quantizers = AttentionQuantizers(own, checkpoint.read_extras, placement, *sizes)
    arguments = {**arguments, "scale": 1.0}
    if quantizers.softmax_name:
        for what in _softmax_lacks(own, arguments):
            raise REFUSALS["softmax-variant"].error(own.name, what=what)
        arguments["attn_backend"] = SoftmaxBackend
    arguments, why_not = choose_cache(build, arguments, quantizers)
    build(layer, arguments)
    quantizers.cached_as_codes = why_not is None and layer.kv_cache_dtype == FP8_CACHE
    is_fp8 = own.fits_fp8_cache and layer.kv_cache_dtype in FP8_NAMES
    quantizers.sets_cache_scales = is_fp8 and not quantizers.softmax_name
    if quantizers.cached_as_codes:
        set_attributes(layer, query_quant=None)
    layer.brevitas = quantizers
    set_attributes(
        layer,
        forward=partial(_forward, layer),
        process_weights_after_loading=partial(_after_loading, layer),
    )
    add_to_compile_key(layer)
    log_cache(layer, why_not)


def _of_block(manifest: Manifest, prefix: str) -> AttentionLayer | None:
    """vLLM's models have many names for an attention module, but each has its block's number."""
    names = (name for name in manifest.attention or () if block_of(f"{name}.") == block_of(prefix))
    return next(map(manifest.attention_layer, names), None)


def build_any(build: Build, layer: Any, arguments: Mapping[str, Any]) -> None:
    """An `AttentionHook`. The layer gets any quantizers that its model's checkpoint has for it."""
    config = arguments.get("quant_config") or get_current_vllm_config().quant_config
    checkpoint, prefix = getattr(config, "checkpoint", None), arguments.get("prefix", "")
    # A float draft is built under its target's config, and may number its blocks from 0 too.
    if not checkpoint or checkpoint.is_built:
        return build(layer, arguments)
    if own := _of_block(checkpoint.manifest, prefix):
        return _build_quantized(build, layer, own, arguments, checkpoint)
    target = arguments.get("kv_sharing_target_layer_name")
    if target and (own := _of_block(checkpoint.manifest, target)):
        raise REFUSALS["vllm-attention"].error(own.name, what=f"a KV cache that {prefix} reads")
    return build(layer, arguments)
