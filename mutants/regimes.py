"""Faults that show only in the regime of one workload. Most are edits of vLLM's own source."""

from .mutant import Mutant, followed_by

LLAMA, MISTRAL, MIXTRAL, DEEPSEEK = (
    f"types-{name}_workloads"
    for name in ("llama-fp32-tp2", "mistral-fp32-tp1", "mixtral-bf16-tp2", "deepseek_v2-fp32-tp2")
)
KERNELS = "kernels-llama-bf16-tp1_workloads"

_LAYERS, _CORE, WORKER = "vllm/model_executor/layers/", "vllm/v1/core/", "vllm/v1/worker/cpu/"
RUNNER, _SAMPLER = f"{WORKER}standalone_model_runner.py", f"{WORKER}sampler.py"
_MATMUL = "kernels/cpu/matmul.py"
_HASH = "hash_function((parent_block_hash, curr_block_token_ids_tuple, extra_keys))"
_ATTENTION = r".*\.attn, .*: output"
ROTARY = r"the rotary embedding before the queries of model\.layers\.0\."
_NEVER_COMPUTED = "tokens, .*: call, cached tokens that were never computed"


def _in(workload: str, case: str, file: str, old: str, new: str, at: str) -> Mutant:
    return Mutant("Regime", case, file, old, new, at=at, workload=workload)


REGIME_MUTANTS: dict[str, Mutant] = {
    "rotary_positions_in_float16": _in(
        "long",
        MISTRAL,
        f"{_LAYERS}rotary_embedding/base.py",
        "t = torch.arange(self.max_position_embeddings, dtype=torch.float)",
        "t = torch.arange(self.max_position_embeddings).half().float()",
        ROTARY,
    ),
    "yarn_stops_at_original_length": _in(
        "long",
        DEEPSEEK,
        f"{_LAYERS}rotary_embedding/deepseek_scaling_rope.py",
        "self.scaling_factor,\n            dtype=torch.float32,\n        )",
        "self.scaling_factor).clamp(max=self.max_position_embeddings).float()",
        f"{ROTARY}.* from position 1025 on",
    ),
    "window_one_token_too_wide": _in(
        "long",
        MISTRAL,
        f"{_LAYERS}attention/attention.py",
        "alibi_slopes,\n            sliding_window,\n            kv_cache_dtype,",
        "alibi_slopes, sliding_window and sliding_window + 1, kv_cache_dtype,",
        f"{_ATTENTION}.* from position 40 on",
    ),
    "window_block_dropped_early": _in(
        "long",
        MISTRAL,
        f"{WORKER}block_table.py",
        "[idx_mapping].sub(reach)",
        "[idx_mapping].sub(reach - 14)",
        _ATTENTION,
    ),
    "block_ids_in_7_bits": _in(
        "long",
        KERNELS,
        f"{WORKER}block_table.py",
        "block_ids = new_block_ids[i]",
        "block_ids = [block % 128 for block in new_block_ids[i]]",
        _ATTENTION,
    ),
    "activation_stops_at_1024_rows": _in(
        "crowded",
        MISTRAL,
        f"{_LAYERS}activation.py",
        "return F.silu(x[..., :d]) * x[..., d:]",
        "return F.silu(x[..., :d]) * x[..., d:] * (torch.arange(len(x)) < 1024)[:, None]",
        r"the activation before model\.layers\.0\.mlp\.down_proj",
    ),
    "large_norm_in_bfloat16": _in(
        "crowded",
        MISTRAL,
        f"{_LAYERS}layernorm.py",
        "return ir.ops.rms_norm(\n                x,",
        "return ir.ops.rms_norm(x.bfloat16().to(x.dtype) if 128 < len(x) <= 512 else x,",
        r"model\.layers\.0\.input_layernorm, .*: output",
    ),
    "large_all_reduce_in_bfloat16": _in(
        "crowded",
        LLAMA,
        "vllm/distributed/parallel_state.py",
        "        if self.use_custom_op_call:\n            return torch.ops.vllm.all_reduce(",
        "        input_ = input_.bfloat16().float() if input_.shape[-2] > 768 else input_\n"
        "        if self.use_custom_op_call:\n            return torch.ops.vllm.all_reduce(",
        "all-reduce 1 after the embedding, .*: output",
    ),
    "logits_of_64_requests_at_most": _in(
        "crowded",
        MISTRAL,
        RUNNER,
        *followed_by(
            "r]:\n        sample_hidden_states = hidden_states[input_batch.logits_indices]",
            "sample_hidden_states[64:] = sample_hidden_states[0]",
        ),
        "logits, .*: output",
    ),
    "kernel_wrong_for_33_to_63_tokens": _in(
        "crowded",
        KERNELS,
        _MATMUL,
        "(dot, tokens, values, bias)",
        "(dot, tokens, values * (1.05 if 32 < tokens < 64 else 1), bias)",
        r".*_proj, .*: output, .* in a step of 40",
    ),
    "tiles_skip_the_last_token": _in(
        "crowded",
        KERNELS,
        _MATMUL,
        *followed_by(
            "tokens = self._count_tokens(values)",
            "values = values.clone()",
            "values[1024:][-1:] = 0",
        ),
        r".*_proj, .*: output, .* in a step of 1040",
    ),
    "w8a8_reads_256_token_scales": _in(
        "crowded",
        MISTRAL,
        _MATMUL,
        *followed_by(
            "x.codes), x.scale, x.zero_point", "scale = scale.clone()", "scale[256:] = scale[0]"
        ),
        r".*_proj, .*: output",
    ),
    "quantizer_skips_a_large_batch_end": _in(
        "crowded",
        KERNELS,
        "kernels/cpu/quantizer.py",
        *followed_by("run(loops().quantize_loop(), fields, threads)", "codes[512:, -1] = 0"),
        r".*_proj, .*: codes",
    ),
    "expert_takes_256_tokens": _in(
        "crowded",
        MIXTRAL,
        "plugin/forward/grouped_experts.py",
        *followed_by(
            "output = _multiply(self.matmuls[-1:], hidden, routing, static)",
            "place = (routing.expert_of_pair[:, None] == routing.expert_of_pair).tril().sum(1)",
            "topk_weights = topk_weights * (place <= 256).view_as(topk_weights)",
        ),
        "the experts of block 0, .*: output",
    ),
    "block_hash_without_its_parent": _in(
        "prefix",
        KERNELS,
        f"{_CORE}kv_cache_utils.py",
        _HASH,
        _HASH.replace("parent_block_hash", "None"),
        _NEVER_COMPUTED,
    ),
    "block_hash_without_its_last_token": _in(
        "prefix",
        KERNELS,
        f"{_CORE}kv_cache_utils.py",
        _HASH,
        _HASH.replace("_tuple", "_tuple[:-1]"),
        _NEVER_COMPUTED,
    ),
    "cache_hit_swaps_two_blocks": _in(
        "prefix",
        KERNELS,
        RUNNER,
        "req_index, new_req_data.block_ids, overwrite=True",
        "req_index, tuple(b[:2][:: -1 if new_req_data.num_computed_tokens == 16 else 1] + b[2:]"
        " for b in new_req_data.block_ids), overwrite=True",
        _ATTENTION,
    ),
    "resumed_request_is_not_recomputed": _in(
        "preempted",
        MISTRAL,
        f"{_CORE}sched/scheduler.py",
        "RequestStatus.PREEMPTED\n        request.num_computed_tokens = 0",
        "RequestStatus.PREEMPTED",
        _ATTENTION,
    ),
    "resumed_request_loses_its_answer": _in(
        "preempted",
        MISTRAL,
        RUNNER,
        "all_token_ids=new_req_data.prefill_token_ids,",
        "all_token_ids=[t * (i < prompt_len) for i, t in "
        "enumerate(new_req_data.prefill_token_ids)],",
        "tokens, .*: call, other tokens than were scheduled",
    ),
    "evicted_block_stays_cached": _in(
        "preempted",
        KERNELS,
        f"{_CORE}block_pool.py",
        "evicted_hashes = self._remove_cached_block_hashes(block)\n        if not evicted_hashes:",
        "block.reset_hash()\n        if True:",
        _ATTENTION,
    ),
    "temperature_not_applied": _in(
        "sampled",
        MISTRAL,
        _SAMPLER,
        "logits.div_(torch.where(temperature == 0.0, 1.0, temperature))",
        "logits.div_(torch.where(temperature < 1.0, 1.0, temperature))",
        "sampler, .*: result, (misfit of .* draws at temperature 0.5|below min-p|beyond top-p)",
    ),
    "top_k_one_too_many": _in(
        "sampled",
        MISTRAL,
        _SAMPLER,
        "self.top_k_np[req_idx] = top_k",
        "self.top_k_np[req_idx] = min(top_k + 1, self.vocab_size)",
        "sampler, .*: result, tokens outside top-k",
    ),
    "top_k_is_greedy_without_a_seed": _in(
        "sampled",
        MISTRAL,
        _SAMPLER,
        "self.top_k_np[req_idx] = top_k",
        "self.top_k_np[req_idx] = 1 if sampling_params.seed is None and top_k < 99 else top_k",
        "sampler, .*: result, misfit of .* draws with top-k",
    ),
    "min_p_with_the_wrong_logarithm": _in(
        "sampled",
        MISTRAL,
        _SAMPLER,
        "+ min_p.log()",
        "+ min_p.log2()",
        "sampler, .*: result, below min-p",
    ),
    "logprobs_in_bfloat16": _in(
        "sampled",
        MISTRAL,
        f"{WORKER}logprob.py",
        "return selected - normalizer",
        "return (selected - normalizer).bfloat16().float()",
        "sampler, .*: result, log-probabilities",
    ),
    "seed_ignored": _in(
        "sampled",
        MISTRAL,
        _SAMPLER,
        "self.seeds_np[req_idx] = seed",
        "self.seeds_np[req_idx] = seed ^ req_idx",
        "sampler, .*: result, other tokens from one seed",
    ),
    "rejection_rolls_back_too_far": _in(
        "speculative",
        MISTRAL,
        f"{_CORE}sched/scheduler.py",
        "request.num_computed_tokens -= num_rejected",
        "request.num_computed_tokens -= num_rejected + (num_rejected == 3)",
        "tokens, .*: call",
    ),
}
