"""What the plugin relies on in vLLM, besides the names that its source imports.

A name is `module:attribute`. Only the reference platform needs the rows under `vllm._cpu_ops`,
and those that name one of its classes.
"""

_LAYERS = "vllm.model_executor.layers"
_LINEAR, _VOCABULARY = f"{_LAYERS}.linear", f"{_LAYERS}.vocab_parallel_embedding"
_MOE = f"{_LAYERS}.fused_moe"
_LOADER = "vllm.model_executor.model_loader"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_UTILS = f"{_LAYERS}.quantization.utils"
_MARLIN = (
    "b_bias= b_scales= global_scale= workspace= b_q_type= size_m= size_n= size_k= use_fp32_reduce="
)
_BUILT = "params_dtype= quant_config= prefix="

# The arguments that we pass, by position, or as `keyword=`.
CALLS = {
    "vllm:LLM": "model=",
    "vllm:LLM.collective_rpc": "self method args=",
    "vllm:LLM.generate": "self prompts sampling_params use_tqdm=",
    "vllm:LLM.enqueue": "self prompts sampling_params lora_request= use_tqdm=",
    "vllm:LLM.reset_prefix_cache": "self",
    "vllm.v1.engine.llm_engine:LLMEngine.step": "self",
    "vllm.v1.engine.llm_engine:LLMEngine.add_request": "self request_id prompt params",
    "vllm.v1.engine.llm_engine:LLMEngine.has_unfinished_requests": "self",
    "vllm.v1.core.block_pool:BlockPool.get_new_blocks": "self num_blocks",
    "vllm.v1.core.block_pool:BlockPool.free_blocks": "self ordered_blocks",
    "vllm.v1.core.block_pool:BlockPool.get_num_free_blocks": "self",
    "vllm.utils.argparse_utils:FlexibleArgumentParser.load_config_file": "self file_path",
    "vllm.v1.worker.worker_base:WorkerBase.execute_model": "self scheduler_output",
    "vllm:EngineArgs": (
        "model= dtype= tensor_parallel_size= pipeline_parallel_size= enable_expert_parallel= "
        "distributed_executor_backend= worker_extension_cls= enforce_eager= compilation_config= "
        "skip_tokenizer_init= language_model_only= skip_mm_profiling= enable_prefix_caching= "
        "max_model_len= max_num_seqs= max_num_batched_tokens= kv_cache_memory_bytes= "
        "gpu_memory_utilization= nnodes= node_rank= master_addr= master_port= "
        "speculative_config= block_size= load_format= enable_lora= max_loras= "
        "max_lora_rank= enable_lora_embedding_modules= enable_mixed_moe_lora_format="
    ),
    f"{_LAYERS}.attention.attention:Attention": (
        "num_heads= head_size= scale= num_kv_heads= cache_config= quant_config= prefix= attn_type= "
        "per_layer_sliding_window= kv_sharing_target_layer_name= attn_backend= head_size_v="
    ),
    f"{_LAYERS}.attention.attention:Attention.forward": "self query key value",
    "vllm.v1.attention.backend:CommonAttentionMetadata": (
        "query_start_loc= query_start_loc_cpu= seq_lens= num_reqs= num_actual_tokens= "
        "max_query_len= max_seq_len= block_table_tensor= slot_mapping="
    ),
    "vllm.v1.kv_cache_interface:AttentionSpec": (
        "block_size= num_kv_heads= head_size= dtype= kv_quant_mode="
    ),
    "vllm.v1.kv_cache_interface:compute_layout_strides": "spec num_blocks num_layers layout",
    "vllm.v1.kv_cache_interface:compute_layer_kv_cache_shape_bytes": "spec num_blocks",
    "vllm.v1.kv_cache_interface:get_block_table_width": "max_num_blocks block_size",
    "vllm.v1.attention.backends.utils:get_supported_kv_cache_layouts": "backends",
    "vllm.v1.attention.backend:AttentionBackend.customize_spec": "spec",
    "vllm.v1.attention.backend:AttentionBackend.get_preferred_block_size": "default_block_size",
    "vllm.config.model:_get_and_verify_dtype": "model_id config dtype is_pooling_model=",
    "vllm.lora.request:LoRARequest": "lora_name lora_int_id lora_path is_3d_lora_weight=",
    "vllm.lora.model_manager:LoRAModelManager._create_lora_modules": "self",
    "vllm.lora.model_manager:LoRAModelManager._add_adapter": "self lora",
    "vllm.lora.model_manager:LoRAModelManager._get_lora_layer_weights": (
        "self lora_model module_name"
    ),
    "vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA.apply": "self x",
    "vllm.lora.layers:VocabParallelEmbeddingWithLoRA.forward": "self x",
    "vllm.distributed.parallel_state:GroupCoordinator.all_reduce": "self input_",
    f"{_MOE}.routed_experts:RoutedExperts._replace_quant_method": "self quant_method",
    "vllm:EngineArgs.create_engine_config": "self headless=",
    "vllm:EngineArgs.create_model_config": "self",
    "vllm:SamplingParams": (
        "temperature= top_k= top_p= min_p= seed= max_tokens= ignore_eos= detokenize= logprobs= "
        "logit_bias= allowed_token_ids= prompt_logprobs= prompt_logprob_token_ids= flat_logprobs="
    ),
    "vllm.distributed:tensor_model_parallel_all_gather": "input_",
    "vllm.distributed.parallel_state:GroupCoordinator.all_gather": "self input_ dim=",
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor": "vllm_config monitor_workers=",
    "vllm.model_executor.models.utils:WeightsMapper.apply_list": "self values",
    "vllm.model_executor.models.registry:_run_in_subprocess": "fn",
    f"{_LAYERS}.quantization:register_quantization_config": "quantization",
    f"{_LOADER}:get_model_loader": "load_config",
    f"{_LOADER}:get_model": "vllm_config= prefix= load_config=",
    f"{_LOADER}:DefaultModelLoader.track_weights_loading": "self model loaded_weights quantized=",
    f"{_LINEAR}:ReplicatedLinear": (
        f"input_size= output_size= bias= skip_bias_add= return_bias= {_BUILT}"
    ),
    f"{_VOCABULARY}:VocabParallelEmbedding": f"num_embeddings= embedding_dim= {_BUILT}",
    f"{_VOCABULARY}:ParallelLMHead": f"num_embeddings= embedding_dim= bias= {_BUILT}",
    f"{_LINEAR}:QKVParallelLinear.weight_loader": "self param loaded_weight loaded_shard_id",
    f"{_LINEAR}:MergedColumnParallelLinear.weight_loader": (
        "self param loaded_weight loaded_shard_id"
    ),
    f"{_MOE}.routed_experts:RoutedExperts.forward_modular": "self x= topk_weights= topk_ids=",
    f"{_MOE}.router.base_router:BaseRouter.select_experts": "self hidden_states router_logits",
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase": "moe",
    "vllm.model_executor.kernels.linear:choose_mp_linear_kernel": "config",
    "vllm.model_executor.kernels.linear:MPLinearLayerConfig": (
        "full_weight_shape= partition_weight_shape= weight_type= act_type= group_size= zero_points="
    ),
    "vllm._custom_ops:cutlass_scaled_mm": "a b scale_a scale_b out_dtype bias",
    "vllm._custom_ops:cutlass_scaled_mm_azp": "a b scale_a scale_b out_dtype azp_adj azp bias",
    "vllm._custom_ops:marlin_gemm": f"a= c= b_q_weight= b_zeros= {_MARLIN}",
    "vllm._custom_ops:moe_wna16_marlin_gemm": (
        "input= output= b_qweight= b_qzeros= sorted_token_ids= expert_ids= num_tokens_past_padded= "
        "topk_weights= moe_block_size= top_k= mul_topk_weights= use_atomic_add= is_zp_float= "
        f"{_MARLIN}"
    ),
    f"{_MOE}.fused_moe:invoke_fused_moe_triton_kernel": (
        "A= B= C= A_scale= B_scale= topk_weights= sorted_token_ids= expert_ids= top_k= config= "
        "num_tokens_post_padded= mul_routed_weight= compute_type= use_fp8_w8a8= use_int8_w8a8= "
        "use_int8_w8a16= use_int4_w4a16= per_channel_quant="
    ),
    f"{_UTILS}.marlin_utils:get_marlin_workspace": "device",
    f"{_UTILS}.marlin_utils_fp4:prepare_fp4_layer_for_marlin": "layer",
    f"{_UTILS}.marlin_utils_fp8:prepare_mxfp8_layer_for_marlin": "layer",
}

# We replace or wrap these, or depend on each argument, so they must have just these parameters.
REPLACED = {
    f"{_LOADER}:DefaultModelLoader.load_model": "self vllm_config model_config prefix",
    f"{_LOADER}:DefaultModelLoader.load_weights": "self model model_config",
    f"{_LOADER}:RunaiModelStreamerLoader.load_weights": "self model model_config",
    f"{_LOADER}:DummyModelLoader.load_weights": "self model model_config",
    f"{_WORKER}.reload_weights": "self weights_iterator weights_path is_checkpoint_format",
    f"{_WORKER}.sleep": "self level",
    "vllm.config:ModelConfig._verify_quantization": "self",
    "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter": "self lora_request",
    f"{_MOE}.routed_experts:RoutedExperts.weight_loader": (
        "self param loaded_weight weight_name shard_id expert_id return_success"
    ),
    "vllm._cpu_ops:apply_logit_bias_cpu": (
        "logits expanded_idx_mapping positions num_allowed_token_ids allowed_token_ids "
        "num_logit_bias logit_bias_token_ids logit_bias min_lens num_stop_token_ids "
        "restore_when_all_masked stop_token_ids check_all_masked_rows"
    ),
    "vllm._cpu_ops:combine_sampled_and_draft_tokens_cpu": (
        "input_ids idx_mapping last_sampled_tokens query_start_loc seq_lens prefill_len "
        "draft_tokens cu_num_logits num_logits num_new_sampled_tokens"
    ),
    "vllm._cpu_ops:compute_slot_mapping_cpu": (
        "block_table slot_mapping idx_mapping query_start_loc positions block_size "
        "mapping_enabled pad_slot_id"
    ),
    "vllm._cpu_ops:gather_block_table_cpu": (
        "block_table output idx_mapping num_blocks num_reqs_padded"
    ),
    "vllm._cpu_ops:get_prompt_logprobs_token_ids_cpu": (
        "num_tokens query_start_loc idx_mapping num_computed_tokens all_token_ids"
    ),
    "vllm._cpu_ops:gumbel_sample_cpu": (
        "logits expanded_idx_mapping temperature seeds positions apply_temperature is_drafting "
        "use_fp64"
    ),
    "vllm._cpu_ops:post_update_cpu": (
        "idx_mapping num_computed_tokens last_sampled_tokens output_bin_counts sampled_tokens "
        "num_sampled num_rejected query_start_loc all_token_ids total_len"
    ),
    "vllm._cpu_ops:prepare_mrope_positions_cpu": (
        "positions prefill_positions prefill_delta idx_mapping query_start_loc prefill_lens "
        "num_computed_tokens"
    ),
    "vllm._cpu_ops:prepare_pos_seq_lens_cpu": (
        "idx_mapping query_start_loc num_computed_tokens pos seq_lens"
    ),
    "vllm._cpu_ops:prepare_prefill_inputs_cpu": (
        "input_ids next_prefill_tokens idx_mapping query_start_loc all_token_ids prefill_len "
        "num_computed_tokens"
    ),
    "vllm._cpu_ops:gather_mla_context_cache_cpu": "src_cache dst block_table starts cu_seq_lens",
    "vllm._custom_ops:topk_softmax": (
        "topk_weights topk_ids token_expert_indices gating_output renormalize "
        "e_score_correction_bias is_padding"
    ),
}

# Each class of vLLM, ours that takes its place, and the methods that vLLM must still call.
OVERRIDES = [
    (
        f"{_LAYERS}.quantization.base_config:QuantizationConfig",
        "plugin.config:BrevitasConfig",
        "get_name get_supported_act_dtypes get_min_capability get_config_filenames from_config "
        "maybe_update_config apply_vllm_mapper get_quant_method",
    ),
    (
        f"{_LINEAR}:LinearMethodBase",
        "plugin.linear:BrevitasLinearMethod",
        "create_weights process_weights_after_loading apply",
    ),
    (
        f"{_VOCABULARY}:UnquantizedEmbeddingMethod",
        "plugin.embedding:BrevitasEmbeddingMethod",
        "create_weights process_weights_after_loading embedding apply",
    ),
    (
        f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase",
        "plugin.experts:BrevitasExpertsMethod",
        "create_weights process_weights_after_loading get_fused_moe_quant_config apply",
    ),
    (
        "vllm.platforms.cpu:CpuPlatform",
        "reference_platform.platform:ReferencePlatform",
        "import_kernels uses_standalone_cpu_model_runner get_attn_backend_cls "
        "check_and_update_config _preferred_block_size_for_backends get_device_communicator_cls",
    ),
    (
        "vllm.v1.worker.cpu_worker:CPUWorker",
        "reference_platform.worker:ReferenceWorker",
        "init_device _maybe_get_memory_pool_context _should_warm_up_model "
        "determine_available_memory sleep wake_up",
    ),
    (
        "vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator",
        "reference_platform.communicator:ReferenceCommunicator",
        "all_gatherv reduce_scatterv",
    ),
    (
        "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner",
        "reference_platform.speculation:NgramRunner",
        "prepare_inputs sample",
    ),
    (
        "vllm.v1.attention.backend:AttentionBackend",
        "reference_platform.attention:ReferenceBackend",
        "get_name get_impl_cls get_builder_cls supported_kv_cache_layouts supports_sliding_window "
        "get_preferred_block_size",
    ),
    (
        "vllm.v1.attention.backend:AttentionMetadataBuilder",
        "reference_platform.attention:MetadataBuilder",
        "build",
    ),
    (
        "vllm.v1.attention.backend:AttentionImpl",
        "reference_platform.attention:ReferenceAttention",
        "__init__ forward",
    ),
    (
        "vllm.v1.attention.backends.mla.cpu_mla:CPUMLAImpl",
        "reference_platform.latent_attention:ReferenceMLA",
        "forward_mqa",
    ),
    (
        f"{_MOE}.unquantized_fused_moe_method:UnquantizedFusedMoEMethod",
        "reference_platform.experts:ReferenceExperts",
        "apply",
    ),
    (
        "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU",
        "reference_platform.lora:ReferencePunicaWrapper",
        "add_shrink add_expand add_lora_embedding add_lora_logits",
    ),
    (
        "vllm.v1.attention.backend:AttentionBackend",
        "plugin.softmax_backend:SoftmaxBackend",
        "get_name get_impl_cls get_builder_cls get_supported_kernel_block_sizes",
    ),
    (
        "vllm.v1.attention.backend:AttentionImpl",
        "plugin.softmax_backend:SoftmaxAttention",
        "__init__ forward",
    ),
]

# What we read or set on instances. We read some with a default, so their loss would be silent.
ATTRIBUTES = {
    "vllm.config:VllmConfig": (
        "quant_config load_config compilation_config additional_config offload_config "
        "weight_transfer_config speculative_config lora_config"
    ),
    "vllm.config:SpeculativeConfig": (
        "method draft_model_config target_model_config draft_load_config"
    ),
    _WORKER: (
        "save_sharded_state save_tensorized_model compute_weight_checksums reset_weights "
        "_discardable_parameters"
    ),
    "vllm.config:CompilationConfig": "static_forward_context cudagraph_mode",
    "vllm.forward_context:ForwardContext": "no_compile_layers is_padding cudagraph_runtime_mode",
    "vllm.lora.model_manager:LoRAModelManager": (
        "model modules device packed_modules_mapping packed_modules lora_config get_adapter"
    ),
    "vllm.lora.lora_model:LoRAModel": "loras is_3d_lora_weight",
    "vllm.lora.worker_manager:WorkerLoRAManager": "_adapter_manager",
    "vllm.config:LoRAConfig": "enable_mixed_moe_lora_format",
    "vllm.distributed.parallel_state:GroupCoordinator": "cpu_group world_size",
    "vllm.v1.kv_cache_interface:AttentionSpec": "block_size page_size_bytes",
    "vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase": (
        "_token_lora_indices _sampler_indices"
    ),
    "vllm.lora.layers:FusedMoE3DWithLoRA": (
        "base_layer punica_wrapper tp_size fully_sharded enable_moe_shared_loras _base_model "
        "w13_lora_a_stacked w13_lora_b_stacked w2_lora_a_stacked w2_lora_b_stacked"
    ),
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase": "moe_kernel",
    "vllm:LLM": "llm_engine",
    "vllm.v1.engine.llm_engine:LLMEngine": "engine_core",
    "vllm.v1.engine.core_client:EngineCoreClient": "shutdown",
    "vllm.v1.core.sched.scheduler:Scheduler": (
        "max_num_scheduled_tokens block_size running requests kv_cache_manager"
    ),
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "block_pool",
    "vllm.v1.request:Request": "num_preemptions num_output_tokens",
    "vllm.config:ModelConfig": (
        "max_model_len max_logprobs logprobs_mode hf_text_config get_sliding_window hf_config "
        "convert_type hf_config_path hf_overrides"
    ),
    "vllm.config:SchedulerConfig": "max_num_seqs enable_chunked_prefill async_scheduling",
    "vllm.platforms.interface:Platform": "device_type supported_dtypes",
    "vllm.config:ParallelConfig": (
        "tensor_parallel_size enable_expert_parallel worker_cls distributed_executor_backend "
        "data_parallel_size all2all_backend"
    ),
    "vllm.v1.worker.worker_base:WorkerBase": (
        "get_model model_runner model_config load_model sample_tokens compile_or_warm_up_model"
    ),
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "num_scheduled_tokens total_num_scheduled_tokens scheduled_new_reqs scheduled_cached_reqs "
        "scheduled_spec_decode_tokens"
    ),
    "vllm.v1.core.sched.output:NewRequestData": "req_id num_computed_tokens",
    "vllm.v1.core.sched.output:CachedRequestData": "req_ids num_computed_tokens",
    f"{_LAYERS}.attention.attention:Attention": (
        "impl layer_name attn_type sliding_window use_mm_prefix dtype kv_cache_torch_dtype "
        "kv_cache_dtype attn_backend query_quant process_weights_after_loading"
    ),
    f"{_LOADER}:DefaultModelLoader": "get_all_weights enable_weights_track track_weights_loading",
    f"{_LAYERS}.quantization.base_config:QuantizationConfig": "packed_modules_mapping",
    f"{_LINEAR}:LinearBase": (
        "prefix input_size output_size has_bias skip_bias_add return_bias params_dtype tp_rank "
        "tp_size quant_method"
    ),
    f"{_LINEAR}:ColumnParallelLinear": "output_partition_sizes bias gather_output",
    f"{_LINEAR}:QKVParallelLinear": "num_kv_head_replicas",
    f"{_LINEAR}:RowParallelLinear": "output_partition_sizes reduce_results input_is_parallel",
    f"{_VOCABULARY}:VocabParallelEmbedding": (
        "prefix org_vocab_size num_org_embeddings_per_partition num_embeddings embedding_dim "
        "input_size output_partition_sizes params_dtype shard_indices"
    ),
    f"{_LAYERS}.attention.mla_attention:MLAAttention": (
        "kv_b_proj is_amx_bmm_enabled is_aiter_triton_fp8_bmm_enabled "
        "is_aiter_triton_fp4_bmm_enabled"
    ),
    f"{_MOE}.routed_experts:RoutedExperts": (
        "layer_name moe_config activation swiglu_limit swiglu_alpha swiglu_beta "
        "apply_router_weight_on_input lora_base_layer_prefix "
        "expert_map_manager ckpt_gate_proj_name ckpt_up_proj_name ckpt_down_proj_name"
    ),
    f"{_LAYERS}.mamba.mamba_mixer2:MambaMixer2": (
        "conv_ssm_forward conv1d A D dt_bias head_dim ssm_state_size tped_dt_size tped_conv_size "
        "tped_intermediate_size split_hidden_states_B_C_fn"
    ),
    f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention": (
        "_forward_core conv1d A_log dt_bias key_dim head_k_dim head_v_dim"
    ),
    f"{_LAYERS}.mamba.short_conv:ShortConv": "forward_cuda conv in_proj out_proj",
    f"{_MOE}.config:FusedMoEConfig": (
        "num_logical_experts experts_per_token has_bias tp_size tp_rank dp_size "
        "is_sequence_parallel"
    ),
    f"{_MOE}.runner.moe_runner:MoERunner": (
        "routed_experts router layer_name routed_scaling_factor moe_config _fused_output_is_reduced"
    ),
}
