"""Quantized attention, and its FP8 KV cache."""

from ..features import Feature
from .declaring import ATTENTION, Table

_BACKEND, _CACHE = "vllm.v1.attention.backend", "vllm.v1.kv_cache_interface"

_attention = Table(Feature.ATTENTION)
BUILD_ATTENTION = _attention.call(
    f"{ATTENTION}:Attention.__init__",
    "self num_heads= head_size= scale= num_kv_heads= cache_config= quant_config= prefix= "
    "attn_type= per_layer_sliding_window= kv_sharing_target_layer_name= attn_backend= "
    "head_size_v= alibi_slopes=",
    why="vLLM shows a layer's arguments to no hook, and keeps only some of them.",
)
_attention.call(f"{ATTENTION}:Attention.forward", "self query key value")
_attention.attributes(
    f"{ATTENTION}:Attention",
    "impl layer_name sliding_window dtype kv_cache_torch_dtype kv_cache_dtype attn_backend "
    "query_quant process_weights_after_loading",
)
_attention.subclass(
    f"{_BACKEND}:AttentionBackend",
    "plugin.attention.softmax_backend:SoftmaxBackend",
    "get_name get_impl_cls get_builder_cls get_supported_kernel_block_sizes "
    "supports_batch_invariance",
)
_attention.subclass(
    f"{_BACKEND}:AttentionMetadataBuilder",
    "plugin.attention.softmax_backend:CommonMetadataBuilder",
    "__init__ build",
)
_attention.subclass(
    f"{_BACKEND}:AttentionImpl",
    "plugin.attention.softmax_backend:SoftmaxAttention",
    "__init__ forward",
)
_attention.attributes("vllm.config:CacheConfig", "cache_dtype")

_fp8 = Table(Feature.FP8_CACHE)
# For keys and for values: the scale on the device, on the host, and as a number.
CACHE_SCALES = {
    operand: [
        _fp8.mention(
            f"{ATTENTION}:_{operand[0]}_scale{form}",
            why="vLLM takes a cache's scales only from a checkpoint in one of its own formats.",
        )
        for form in ("", "_cpu", "_float")
    ]
    for operand in ("key", "value")
}
_fp8.call(
    f"{_BACKEND}:CommonAttentionMetadata",
    "query_start_loc= query_start_loc_cpu= seq_lens= num_reqs= num_actual_tokens= "
    "max_query_len= max_seq_len= block_table_tensor= slot_mapping=",
)
_fp8.call(f"{_CACHE}:AttentionSpec", "block_size= num_kv_heads= head_size= dtype= kv_quant_mode=")
_fp8.call(f"{_CACHE}:compute_layout_strides", "spec num_blocks num_layers layout")
_fp8.call(f"{_CACHE}:compute_layer_kv_cache_shape_bytes", "spec num_blocks")
_fp8.call(f"{_CACHE}:get_block_table_width", "max_num_blocks block_size")
_fp8.call("vllm.v1.attention.backends.utils:get_supported_kv_cache_layouts", "backends")
_fp8.call(f"{_BACKEND}:AttentionBackend.customize_spec", "spec")
_fp8.call(f"{_BACKEND}:AttentionBackend.get_preferred_block_size", "default_block_size")
_fp8.attributes(f"{_CACHE}:AttentionSpec", "block_size page_size_bytes")
_fp8.attributes("vllm.config:CacheConfig", "kv_cache_dtype_skip_layers")
