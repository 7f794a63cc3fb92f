"""The reference platform, which runs vLLM's CUDA wheel on a CPU. Its LoRA is in `lora.py`."""

from ..features import Feature
from .declaring import LAYERS, LOADER, MOE, Table

_BACKEND = "vllm.v1.attention.backend"
_NO_OPERATOR = "The wheel has no such operator for a CPU."
_WORKER = "vllm.v1.worker.cpu_worker:CPUWorker"
_RUNNER = "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner"

_platform = Table(Feature.REFERENCE_PLATFORM)
# By name, the parameters of each operator that vLLM's model runner for a CPU calls.
_RUNNER_OPERATORS = {
    "apply_logit_bias": "logits expanded_idx_mapping positions num_allowed_token_ids "
    "allowed_token_ids num_logit_bias logit_bias_token_ids logit_bias min_lens num_stop_token_ids "
    "restore_when_all_masked stop_token_ids check_all_masked_rows",
    "combine_sampled_and_draft_tokens": "input_ids idx_mapping last_sampled_tokens "
    "query_start_loc seq_lens prefill_len draft_tokens cu_num_logits num_logits "
    "num_new_sampled_tokens",
    "compute_slot_mapping": "block_table slot_mapping idx_mapping query_start_loc positions "
    "block_size mapping_enabled pad_slot_id",
    "gather_block_table": "block_table output idx_mapping num_blocks num_reqs_padded",
    "get_prompt_logprobs_token_ids": "num_tokens query_start_loc idx_mapping num_computed_tokens "
    "all_token_ids",
    "gumbel_sample": "logits expanded_idx_mapping temperature seeds positions apply_temperature "
    "is_drafting use_fp64",
    "post_update": "idx_mapping num_computed_tokens last_sampled_tokens output_bin_counts "
    "sampled_tokens num_sampled num_rejected query_start_loc all_token_ids total_len",
    "prepare_mrope_positions": "positions prefill_positions prefill_delta idx_mapping "
    "query_start_loc prefill_lens num_computed_tokens",
    "prepare_pos_seq_lens": "idx_mapping query_start_loc num_computed_tokens pos seq_lens",
    "prepare_prefill_inputs": "input_ids next_prefill_tokens idx_mapping query_start_loc "
    "all_token_ids prefill_len num_computed_tokens",
}
RUNNER_OPERATORS = {
    name: _platform.replacement(f"vllm._cpu_ops:{name}_cpu", parameters, why=_NO_OPERATOR)
    for name, parameters in _RUNNER_OPERATORS.items()
}
BIND_MEMORY = _platform.mention(f"{_WORKER}.init_cpu_memory_env", why=_NO_OPERATOR)
DUMMY_RUN = _platform.call(
    f"{_RUNNER}._dummy_run",
    "self num_tokens",
    why="Only a step shows that a model needs a kernel which we lack, and a request is too late.",
)
INVARIANT_OPERATORS = _platform.replacement(
    "vllm.model_executor.determinism.batch_invariant:enable_batch_invariant_mode",
    "",
    why="It would replace torch's own operators with Triton kernels, which need a GPU.",
)
DISCARDABLE = _platform.call(
    f"{_WORKER}._discardable_parameters",
    "self model",
    why="The simulated sleep must overwrite just what a real one discards.",
)
_platform.attribute(
    "vllm.platforms.interface:Platform._enum", why="Each platform sets it, to say what kind it is."
)
_platform.subclass(
    "vllm.platforms.cpu:CpuPlatform",
    "reference_platform.platform:ReferencePlatform",
    "import_kernels uses_standalone_cpu_model_runner get_attn_backend_cls get_punica_wrapper "
    "check_and_update_config get_device_communicator_cls opaque_attention_op",
    _preferred_block_size_for_backends="Blocks must be as small as a GPU's, and a CPU's are not.",
)
_platform.subclass(
    _WORKER,
    "reference_platform.worker:ReferenceWorker",
    "init_device load_model compile_or_warm_up_model determine_available_memory sleep wake_up "
    "execute_model sample_tokens",
    _maybe_get_memory_pool_context="The pool is CUDA's.",
    _should_warm_up_model="vLLM's warm-up needs the operators of a CPU build.",
)
_platform.subclass(
    "vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator",
    "reference_platform.communicator:ReferenceCommunicator",
    "all_reduce all_gatherv reduce_scatterv",
)
_platform.subclass(
    f"{_BACKEND}:AttentionBackend",
    "reference_platform.attention:ReferenceBackend",
    "get_name get_impl_cls get_builder_cls supported_kv_cache_layouts supports_sliding_window "
    "supports_batch_invariance supports_sink supports_mm_prefix",
)
_platform.subclass(
    f"{_BACKEND}:AttentionMetadataBuilder",
    "reference_platform.attention:MetadataBuilder",
    "__init__ build",
)
_platform.subclass(
    f"{_BACKEND}:AttentionImpl",
    "reference_platform.attention:ReferenceAttention",
    "__init__ forward",
)
_platform.attributes("vllm.platforms.interface:Platform", "simple_compile_backend ray_device_key")
_platform.attributes("vllm.config:ParallelConfig", "assigned_physical_gpu_ids")
_platform.attributes("vllm.config:KernelConfig", "enable_jit_warmup")
_platform.attributes(
    "vllm.config:CompilationConfig", "mode cudagraph_capture_sizes ir_enable_torch_wrap"
)

_loops = Table(Feature.CPU_LOOPS)
FLOAT_MATMUL = _loops.replacement(
    f"{LAYERS}.utils:default_unquantized_gemm",
    "layer x weight bias",
    why="torch's own matmul in bfloat16 is slow for a few tokens, or on AVX2 for any number.",
)
_loops.call("vllm.ir.op:IrOp.register_impl", "self provider supports_args=")
_loops.call("vllm.ir.op:IrOp.set_default", "self priority")
_loops.call("vllm.ir.op:IrOp.get_priority", "self")
for _name, _inputs in ("rms_norm", "x"), ("fused_add_rms_norm", "x x_residual"):
    _loops.replacement(
        f"vllm.ir.ops:{_name}._fake_fn",
        f"{_inputs} weight epsilon variance_size",
        why="vLLM refuses a provider whose signature differs, and only this has the op's own.",
    )

_experts = Table(Feature.REFERENCE_EXPERTS)
_ROUTING = "topk_weights topk_ids token_expert_indices gating_output renormalize"
TOPK_SOFTMAX = _experts.replacement(
    "vllm._custom_ops:topk_softmax",
    f"{_ROUTING} e_score_correction_bias is_padding",
    why=_NO_OPERATOR,
)
TOPK_SIGMOID = _experts.replacement(
    "vllm._custom_ops:topk_sigmoid",
    f"{_ROUTING} e_score_correction_bias routed_scaling_factor is_padding",
    why=_NO_OPERATOR,
)
CHECK_MOE_CONFIG = _experts.replacement(
    f"{MOE}.config:FusedMoEConfig.__post_init__",
    "self",
    why="It refuses experts without a gate on any platform but three of vLLM's own.",
)
_experts.subclass(
    f"{MOE}.unquantized_fused_moe_method:UnquantizedFusedMoEMethod",
    "reference_platform.experts:ReferenceExperts",
    "process_weights_after_loading apply",
)
_experts.attributes(f"{MOE}.fused_moe_method_base:FusedMoEMethodBase", "is_monolithic")

_mla = Table(Feature.REFERENCE_MLA)
_ONLY_ON_CPU = "vLLM has this in torch, but uses it only on its own CPU platform."
GATHER_CONTEXT = _mla.attribute("vllm._custom_ops:gather_and_maybe_dequant_cache", why=_NO_OPERATOR)
GATHER_CONTEXT_ON_CPU = _mla.call(
    "vllm._cpu_ops:gather_mla_context_cache_cpu",
    "src_cache= dst= block_table= starts= cu_seq_lens=",
    why=_ONLY_ON_CPU,
)
MERGE_STATES = _mla.attribute(
    f"{LAYERS}.attention.mla_attention:merge_attn_states", why="It launches a Triton kernel."
)
MERGE_STATES_IN_TORCH = _mla.attribute(
    "vllm.v1.attention.ops.merge_attn_states:_merge_attn_states_torch", why=_ONLY_ON_CPU
)
_mla.subclass(
    "vllm.v1.attention.backends.mla.cpu_mla:CPUMLABackend",
    "reference_platform.latent_attention:ReferenceMLABackend",
    "get_supported_head_sizes get_impl_cls",
)
_mla.subclass(
    "vllm.v1.attention.backends.mla.cpu_mla:CPUMLAImpl",
    "reference_platform.latent_attention:ReferenceMLA",
    "forward_mqa",
)

_recurrent = Table(Feature.REFERENCE_RECURRENT)
_MAMBA = f"{LAYERS}.mamba.abstract:MambaBase"
_MAMBA2 = f"{LAYERS}.mamba.mamba_mixer2:MambaMixer2"
_GATED_DELTA = f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention"
_SHORT_CONV = f"{LAYERS}.mamba.short_conv:ShortConv"
MAMBA2_SCAN, GATED_DELTA_SCAN, SHORT_CONV_SCAN = (
    _recurrent.attribute(path, why="It launches the Triton kernels of this layer's scan.")
    for path in (
        f"{_MAMBA2}.conv_ssm_forward",
        f"{_GATED_DELTA}._forward_core",
        f"{_SHORT_CONV}.forward_cuda",
    )
)
RECURRENT_BACKEND = _recurrent.attribute(
    f"{_MAMBA}.get_attn_backend", why="A platform has no say in a recurrent layer's back end."
)
_ALIGNMENT = "Without one, the scheduler ends a chunk at each block whose state it wants to cache."
CHECKPOINT_ALIGNMENT = _recurrent.attribute(
    f"{_MAMBA}.get_cache_checkpoint_alignment", why=_ALIGNMENT, releases=">=0.35"
)
PREFILL_ALIGNMENT = _recurrent.attribute(
    f"{_MAMBA}.get_prefill_checkpoint_alignment", why=_ALIGNMENT, releases="==0.34.*"
)
CACHE_SPEC = _recurrent.attribute(
    f"{_MAMBA}.get_kv_cache_spec",
    why="In vLLM 0.34, a subclass puts an alignment into it.",
    releases="==0.34.*",
)
_recurrent.attributes(
    _MAMBA2,
    "conv1d A D dt_bias head_dim ssm_state_size tped_dt_size tped_conv_size "
    "tped_intermediate_size split_hidden_states_B_C_fn activation",
)
_recurrent.attribute("vllm.envs:VLLM_GDN_DECODE_KERNEL")
_recurrent.attributes(_GATED_DELTA, "conv1d A_log dt_bias key_dim head_k_dim head_v_dim")
_recurrent.attribute(f"{_GATED_DELTA}.beta_scale", releases=">=0.35")
_recurrent.attributes(_SHORT_CONV, "conv in_proj out_proj")

_drafts = Table(Feature.REFERENCE_DRAFTS)
UNSUPPORTED_ON_CPU = _drafts.replacement(
    "vllm.config:VllmConfig._get_standalone_cpu_model_runner_unsupported_features",
    "self",
    why="vLLM refuses speculation for its own CPU model runner, to which we add it.",
)
_drafts.subclass(
    _RUNNER,
    "reference_platform.speculation:NgramRunner",
    "__init__ prepare_inputs sample",
)
_drafts.subclass(
    _RUNNER, "reference_platform.draft_models:DraftModelRunner", "load_model sample get_draft_model"
)
_drafts.attributes(_WORKER, "take_draft_token_ids")
_drafts.call(f"{LOADER}:get_model", "vllm_config= prefix= load_config=")
_drafts.attributes(f"{LAYERS}.attention.attention:Attention", "kv_cache")
