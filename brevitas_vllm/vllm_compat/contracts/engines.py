"""Starting an engine, driving it and recording it."""

from ..features import Feature
from .declaring import ATTENTION, LAYERS, MOE, Table

_ENGINE = "vllm.v1.engine.llm_engine:LLMEngine"
_BLOCKS = "vllm.v1.core.block_pool:BlockPool"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_CACHE = "vllm.v1.kv_cache_interface"
_OUTPUT = "vllm.v1.core.sched.output"
_RUNNER = f"{MOE}.runner.moe_runner:MoERunner"

_engines = Table(Feature.ENGINES)
_engines.call("vllm:LLM", "model=")
_engines.call("vllm:LLM.collective_rpc", "self method args=")
_engines.call("vllm:LLM.enqueue", "self prompts sampling_params lora_request= use_tqdm=")
_engines.call("vllm:LLM.reset_prefix_cache", "self")
_engines.call(f"{_ENGINE}.step", "self")
_engines.call(f"{_BLOCKS}.get_new_blocks", "self num_blocks")
_engines.call(f"{_BLOCKS}.free_blocks", "self ordered_blocks")
_engines.call(f"{_BLOCKS}.get_num_free_blocks", "self")
_engines.call("vllm.utils.argparse_utils:FlexibleArgumentParser.load_config_file", "self file_path")
_engines.call("vllm.v1.worker.worker_base:WorkerBase.execute_model", "self scheduler_output")
_engines.call("vllm:EngineArgs.create_model_config", "self")
_engines.call("vllm.distributed:tensor_model_parallel_all_gather", "input_")
_engines.call(
    "vllm:EngineArgs",
    "model= dtype= tensor_parallel_size= pipeline_parallel_size= enable_expert_parallel= "
    "distributed_executor_backend= worker_extension_cls= enforce_eager= compilation_config= "
    "skip_tokenizer_init= language_model_only= skip_mm_profiling= enable_prefix_caching= "
    "max_model_len= max_num_seqs= max_num_batched_tokens= kv_cache_memory_bytes= "
    "gpu_memory_utilization= "
    "speculative_config= block_size= load_format=",
)
_engines.call(
    "vllm:SamplingParams",
    "temperature= top_k= top_p= min_p= seed= max_tokens= ignore_eos= detokenize= logprobs= "
    "logit_bias= allowed_token_ids= repetition_penalty= presence_penalty= frequency_penalty= "
    "min_tokens= stop_token_ids= prompt_logprobs= n=",
)
BAD_WORD_TOKENS = _engines.attribute(
    "vllm:SamplingParams._bad_words_token_ids",
    why="vLLM takes bad words only as text, and the workloads have no tokenizer.",
)
BATCH_DEFAULTS = _engines.call(
    "vllm:EngineArgs.get_batch_defaults",
    "world_size",
    why="`vllm.LLM` has no argument that gives it the default limits of `vllm serve`.",
)
_engines.call(f"{_ENGINE}.abort_request", "self request_ids internal=")
_engines.call(f"{_ENGINE}.has_unfinished_requests", "self")
_engines.call("vllm.config:ModelConfig.get_and_verify_max_len", "self max_model_len")
_engines.call("vllm.config:ModelConfig.try_get_generation_config", "self")
_engines.attributes(_BLOCKS, "num_gpu_blocks")
_engines.attributes("vllm.v1.core.kv_cache_utils:KVCacheBlock", "block_id")
_engines.attributes("vllm.config:CompilationConfig", "max_cudagraph_capture_size")
_engines.mention("vllm.v1.worker.worker_base:WorkerWrapperBase.init_worker_extension")
_engines.attributes("vllm:LLM", "llm_engine")
_engines.attributes(_ENGINE, "engine_core")
_engines.attributes("vllm.v1.engine.core_client:EngineCoreClient", "shutdown")
_engines.attributes(
    _SCHEDULER,
    "max_num_scheduled_tokens block_size running requests kv_cache_manager "
    "need_mamba_block_aligned_split",
)
_engines.attribute(f"{_SCHEDULER}.pp_microbatch_cap", releases=">=0.35")
_engines.attribute(f"{_SCHEDULER}.prefill_chunk_alignment", releases=">=0.36")
_engines.attributes("vllm.v1.core.kv_cache_manager:KVCacheManager", "block_pool")
_engines.attributes("vllm.v1.request:Request", "num_preemptions num_output_tokens output_token_ids")
_engines.attributes(
    "vllm.config:ModelConfig",
    "max_model_len max_logprobs logprobs_mode get_sliding_window is_mm_prefix_lm get_hidden_size",
)
_engines.attributes(
    "vllm.config:SchedulerConfig",
    "max_num_seqs enable_chunked_prefill async_scheduling disable_chunked_mm_input",
)
_engines.attributes(
    "vllm.v1.worker.worker_base:WorkerBase",
    "get_model model_runner model_config load_model sample_tokens compile_or_warm_up_model",
)
_engines.attributes(
    "vllm.model_executor.models.interfaces_base:VllmModelForTextGeneration",
    "embed_input_ids compute_logits",
)
_engines.attributes(
    f"{_OUTPUT}:SchedulerOutput",
    "num_scheduled_tokens total_num_scheduled_tokens scheduled_new_reqs scheduled_cached_reqs "
    "scheduled_spec_decode_tokens",
)
_engines.attributes(f"{_OUTPUT}:NewRequestData", "req_id num_computed_tokens block_ids")
_engines.attributes(f"{_OUTPUT}:CachedRequestData", "req_ids num_computed_tokens new_block_ids")
_engines.call("vllm.v1.worker.gpu_worker:Worker.initialize_from_config", "self kv_cache_config")
_engines.call("vllm.config:get_layers_from_vllm_config", "vllm_config layer_type")
_engines.attributes(f"{_CACHE}:KVCacheConfig", "kv_cache_groups")
_engines.attribute(f"{_CACHE}:KVCacheGroupSpec.layer_names", releases="<0.35")
_engines.attribute(f"{_CACHE}:KVCacheGroup.layer_names", releases=">=0.35")
_engines.attributes(f"{ATTENTION}:Attention", "attn_type use_mm_prefix")
_engines.attributes(f"{LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding", "shard_indices")

_experts = Table(Feature.RECORDING_EXPERTS)
OUTPUT_IS_REDUCED = _experts.attribute(
    f"{_RUNNER}._fused_output_is_reduced",
    why="Nothing public says whether the ranks' outputs of the experts are partial sums.",
)
_experts.call(
    f"{MOE}.routed_experts:RoutedExperts.forward_modular", "self x= topk_weights= topk_ids="
)
_experts.call(
    f"{MOE}.router.base_router:BaseRouter.select_experts", "self hidden_states router_logits"
)
_experts.mention(f"{_RUNNER}.reduce_commutative")
_experts.attributes(_RUNNER, "routed_experts router layer_name routed_scaling_factor moe_config")
_experts.attributes(f"{MOE}.config:FusedMoEConfig", "is_sequence_parallel hidden_dim_unpadded")
_experts.attributes(f"{MOE}.routed_experts:RoutedExperts", "global_num_experts")

_methods = Table(Feature.RECORDING_METHODS)
_FUSED_QUANTIZER = f"{LAYERS}.fusion.quant_activation"
INPUT_QUANT_KEY = _methods.mention(
    f"{_FUSED_QUANTIZER}:_input_quant_key",
    why="Nothing public says which layers can get their input quantized already.",
    releases=">=0.36",
)
UNQUANTIZED_INPUT = _methods.mention(
    f"{_FUSED_QUANTIZER}:requires_unquantized_input", releases=">=0.36"
)
_methods.attribute("vllm.v1.attention.backend:AttentionImpl.supports_quant_query_input")
_methods.attribute(f"{MOE}.modular_kernel:FusedMoEKernel.fused_experts")
_methods.mention(f"{LAYERS}.quantization.compressed_tensors.compressed_tensors:scheme")

_mla = Table(Feature.RECORDING_MLA)
_mla.call(
    f"{LAYERS}.attention.mla_attention:MLAAttention.forward_impl",
    "self q k_c_normed k_pe kv_cache attn_metadata output=",
)

_lora = Table(Feature.RECORDING_LORA)
_lora.call("vllm.lora.request:LoRARequest", "lora_name lora_int_id lora_path is_3d_lora_weight=")
_lora.call("vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA.apply", "self x")
_lora.attributes(
    "vllm:EngineArgs", "enable_lora max_loras max_lora_rank enable_mixed_moe_lora_format"
)
# Without this argument, the embedding and the head always have LoRA.
VOCABULARY_LORA = _lora.attribute(
    "vllm:EngineArgs.enable_lora_embedding_modules", releases=">=0.35"
)
_lora.attributes("vllm.lora.model_manager:LoRAModelManager", "get_adapter")

_scoring = Table(Feature.SCORING)
_scoring.attributes("vllm:SamplingParams", "prompt_logprobs prompt_logprob_token_ids flat_logprobs")
_scoring.call("vllm:LLM.generate", "self prompts sampling_params use_tqdm=")
_scoring.call(f"{_ENGINE}.add_request", "self request_id prompt params")

_machines = Table(Feature.SEVERAL_MACHINES)
_machines.attributes("vllm:EngineArgs", "nnodes node_rank master_addr master_port")
_machines.call("vllm:EngineArgs.create_engine_config", "self usage_context headless=")
_machines.call(
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor", "vllm_config monitor_workers="
)

_order = Table(Feature.BATCH_ORDER)
_order.attribute("vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model_state")
_order.attributes("vllm.v1.worker.gpu.model_runner:ExecuteModelState", "input_batch hidden_states")

_replay = Table(Feature.REPLAYING_OPS)
_replay.attribute(f"{LAYERS}.layernorm:RMSNorm.variance_epsilon")
_replay.attributes(
    f"{LAYERS}.rotary_embedding.base:RotaryEmbeddingBase", "head_size rotary_dim is_neox_style"
)

_starts = Table(Feature.QUICK_STARTS)
YIELD_WHILE_WAITING = _starts.attribute(
    "vllm.distributed.device_communicators.shm_broadcast:sched_yield",
    why="A process that waits for a message would spin, on a core that a worker needs.",
)
RUN_IN_SUBPROCESS = _starts.replacement(
    "vllm.model_executor.models.registry:_run_in_subprocess",
    "fn",
    why="To inspect a class of model, vLLM would import itself again in a new process.",
)
