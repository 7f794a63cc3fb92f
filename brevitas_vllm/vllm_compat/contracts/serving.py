"""Loading and serving a checkpoint, with its experts and MLA."""

from ..features import Feature
from .declaring import LAYERS, LOADER, MOE, Table

_LINEAR, _VOCABULARY = f"{LAYERS}.linear", f"{LAYERS}.vocab_parallel_embedding"
_BUILT = "params_dtype= quant_config= prefix="

_serving = Table(Feature.SERVING)
RESOLVE_DTYPE = _serving.call(
    "vllm.config.model:_get_and_verify_dtype",
    "model_id config dtype is_pooling_model=",
    why="vLLM settles `auto` before it asks a quantization method, and never takes float32.",
)
LOAD_WEIGHTS = [
    _serving.call(
        f"{LOADER}:{loader}.load_weights",
        "self model model_config",
        why="A quantization method has no hook that sees the whole model, or all of its tensors.",
    )
    for loader in ("DefaultModelLoader", "RunaiModelStreamerLoader", "DummyModelLoader")
]
MISSING_ATTRIBUTE = [
    _serving.attribute(
        f"{layer}.__getattr__",
        why="A model that reads a packed layer's `weight` would get an error that names no layer.",
    )
    for layer in (f"{_LINEAR}:LinearBase", f"{_VOCABULARY}:VocabParallelEmbedding")
]
ENCODE_LAYER_NAME, RESOLVE_LAYER_NAME = (
    _serving.call(
        f"vllm.utils.torch_utils:{name}",
        "layer_name",
        why="A plain string would be a constant of the graph, and each block would compile anew.",
    )
    for name in ("_encode_layer_name", "_resolve_layer_name")
)
_serving.subclass(
    f"{LAYERS}.quantization.base_config:QuantizationConfig",
    "plugin.config:BrevitasConfig",
    "get_name get_supported_act_dtypes get_min_capability get_config_filenames "
    "from_config maybe_update_config apply_vllm_mapper get_quant_method",
)
_serving.subclass(
    f"{_LINEAR}:LinearMethodBase",
    "plugin.linear:BrevitasLinearMethod",
    "create_weights process_weights_after_loading apply",
)
_serving.subclass(
    f"{_VOCABULARY}:UnquantizedEmbeddingMethod",
    "plugin.embedding:BrevitasEmbeddingMethod",
    "create_weights process_weights_after_loading embedding apply",
)
_serving.call(f"{LAYERS}.quantization:register_quantization_config", "quantization")
_serving.call("vllm.distributed.parallel_state:GroupCoordinator.all_reduce", "self input_")
_serving.call("vllm.distributed.parallel_state:GroupCoordinator.all_gather", "self input_ dim=")
_serving.call("vllm.model_executor.models.utils:WeightsMapper.apply_list", "self values")
_serving.call(f"{LOADER}:get_model_loader", "load_config")
_serving.call(
    f"{LOADER}:DefaultModelLoader.track_weights_loading", "self model loaded_weights quantized="
)
_serving.call(
    f"{_LINEAR}:ReplicatedLinear",
    f"input_size= output_size= bias= skip_bias_add= return_bias= {_BUILT}",
)
_serving.call(f"{_VOCABULARY}:VocabParallelEmbedding", f"num_embeddings= embedding_dim= {_BUILT}")
_serving.call(f"{_VOCABULARY}:ParallelLMHead", f"num_embeddings= embedding_dim= bias= {_BUILT}")
for _fused in "QKVParallelLinear", "MergedColumnParallelLinear":
    _serving.call(f"{_LINEAR}:{_fused}.weight_loader", "self param loaded_weight loaded_shard_id")
_serving.mention(f"{_LINEAR}:ColumnParallelLinear.output_dim")
_serving.mention("vllm.model_executor.models.interfaces_base:is_pooling_model")
_serving.attributes(
    "vllm.config:VllmConfig",
    "quant_config load_config compilation_config additional_config offload_config "
    "weight_transfer_config speculative_config lora_config",
)
_serving.attributes(
    "vllm.config:ModelConfig",
    "hf_config hf_text_config convert_type hf_config_path hf_overrides revision enable_sleep_mode",
)
_serving.attributes(
    "vllm.config:ParallelConfig",
    "tensor_parallel_size enable_expert_parallel worker_cls data_parallel_size all2all_backend",
)
_serving.attributes("vllm.config:CompilationConfig", "static_forward_context cudagraph_mode")
_serving.attributes("vllm.forward_context:ForwardContext", "no_compile_layers")
_serving.attributes("vllm.distributed.parallel_state:GroupCoordinator", "cpu_group world_size")
_serving.attributes("vllm.platforms.interface:Platform", "device_type supported_dtypes")
_serving.attributes(
    f"{LAYERS}.quantization.base_config:QuantizationConfig", "packed_modules_mapping"
)
_serving.attributes(
    f"{_LINEAR}:LinearBase",
    "prefix input_size output_size has_bias skip_bias_add return_bias params_dtype tp_rank "
    "tp_size quant_method",
)
_serving.attributes(f"{_LINEAR}:ColumnParallelLinear", "output_partition_sizes bias gather_output")
_serving.attributes(f"{_LINEAR}:QKVParallelLinear", "num_kv_head_replicas")
_serving.attributes(
    f"{_LINEAR}:RowParallelLinear", "output_partition_sizes reduce_results input_is_parallel"
)
_serving.attributes(
    f"{_VOCABULARY}:VocabParallelEmbedding",
    "prefix org_vocab_size num_org_embeddings_per_partition num_embeddings embedding_dim "
    "input_size output_partition_sizes params_dtype",
)

VERIFY_QUANTIZATION = Table(Feature.EXPORT_CHECK).replacement(
    "vllm.config:ModelConfig._verify_quantization",
    "self",
    why="Brevitas' own export names no quantization method, so none of ours is ever asked.",
)

_experts = Table(Feature.EXPERTS)
_experts.subclass(
    f"{MOE}.fused_moe_method_base:FusedMoEMethodBase",
    "plugin.experts:BrevitasExpertsMethod",
    "create_weights process_weights_after_loading get_fused_moe_quant_config apply",
)
_experts.call(f"{MOE}.fused_moe_method_base:FusedMoEMethodBase", "moe")
_experts.replacement(
    f"{MOE}.routed_experts:RoutedExperts.weight_loader",
    "self param loaded_weight weight_name shard_id expert_id return_success",
)
_experts.attributes(
    f"{MOE}.routed_experts:RoutedExperts",
    "layer_name moe_config activation swiglu_limit swiglu_alpha swiglu_beta "
    "apply_router_weight_on_input expert_map_manager ckpt_gate_proj_name ckpt_up_proj_name "
    "ckpt_down_proj_name",
)
_experts.attributes(
    f"{MOE}.config:FusedMoEConfig", "num_logical_experts experts_per_token has_bias tp_size tp_rank"
)

SHARED_EXPERTS_STREAM = Table(Feature.SHARED_EXPERTS).attribute(
    f"{MOE}.runner.shared_experts:SharedExperts._stream",
    why="Collectives on two streams can deadlock, and vLLM's own switch holds for all layers.",
)

_mla = Table(Feature.MLA)
_mla.attribute(f"{LAYERS}.attention.mla_attention:MLAAttention.kv_b_proj")
# With one of these flags, MLA reads `kv_b_proj.weight` as a float tensor, or quantizes it again.
MLA_BYPASSES = [
    _mla.attribute(f"{LAYERS}.attention.mla_attention:MLAAttention.is_{kind}_bmm_enabled")
    for kind in ("amx", "aiter_triton_fp8", "aiter_triton_fp4")
]

_batch_scales = Table(Feature.BATCH_SCALES)
_batch_scales.attributes("vllm.forward_context:ForwardContext", "is_padding cudagraph_runtime_mode")
_batch_scales.attribute("vllm.envs:VLLM_MOE_SKIP_PADDING")

Table(Feature.DRAFTS).attributes(
    "vllm.config:SpeculativeConfig",
    "method draft_model_config target_model_config draft_load_config",
)
