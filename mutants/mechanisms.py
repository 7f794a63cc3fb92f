"""Faults in what only some model types have: sections, kinds of expert and attention, and state."""

from .mutant import Mutant, followed_by

GEMMA2, GEMMA3, GEMMA4, GEMMA4_MOE, GPT_OSS, LLAMA4, GLM4, QWEN3_5, NEMOTRON, GRANITE = (
    f"types-{name}-fp32-tp2"
    for name in (
        *("gemma2", "gemma3", "gemma4", "gemma4_moe", "gpt_oss", "llama4", "glm4_moe"),
        *("qwen3_5", "nemotron_h", "granitemoehybrid"),
    )
)
GRANITE_WORKLOADS = "types-granitemoehybrid-fp32-tp1_workloads"

_LOADING, _EXPERTS = "plugin/shard_loader.py", "plugin/experts.py"
_ACTIVATIONS = "numerics/expert_activations.py"
_ATTENTION, _SCANS = "reference_platform/attention.py", "reference_platform/recurrent.py"
_ROUTING = "vllm/model_executor/layers/fused_moe/router/grouped_topk_router.py"
_ROWS = "stored, rows = self._as_stored(logical.layer, suffix, sources[outputs] - first_row)"
_AT_ATTENTION, _AT_SCAN = r".*\.attn, .*: output", "the recurrent scan before "
_AT_ACTIVATION = r"the activation before .*experts\.\d\.down_proj"
_ROUTER = r"the router of block \d, .*: "

MECHANISM_MUTANTS: dict[str, Mutant] = {
    "sections_read_as_one": Mutant(
        "Section",
        QWEN3_5,
        _LOADING,
        *followed_by(
            "gets_a_row = row_of_output >= 0",
            "if shard_id and isinstance(shard_id[0], tuple):",
            "    row_of_output[gets_a_row] = row_of_output[0] + gets_a_row.nonzero()[:, 0]",
        ),
        at=_AT_SCAN,
    ),
    "shared_group_split_between_ranks": Mutant(
        "Section",
        GRANITE,
        "vllm/model_executor/layers/mamba/mamba_mixer2.py",
        "loaded_start_idx = loaded_boundary + loaded_skip",
        "loaded_start_idx = loaded_boundary + loaded_skip + duplicate_groups * tp_rank"
        " * (loaded_weight.dtype == torch.int64)",
        at=r".*\.(in|out)_proj, ",
    ),
    "copy_of_k_reversed": Mutant(
        "Copy",
        GEMMA4_MOE,
        _LOADING,
        *followed_by(
            _ROWS,
            'if shard_id == ("v",) and "k_proj" in logical.layer.name: rows = rows.flip(0)',
            indent=12,
        ),
        at=r".*\.k_proj, .*: output",
    ),
    "zero_points_not_reordered": Mutant(
        "Copy",
        LLAMA4,
        _LOADING,
        "return stored, orders[suffix].argsort()[stored]",
        "return stored, rows",
        at=r".*\.[qk]_proj, .*: output",
    ),
    "gelu_experts_use_erf": Mutant(
        "Activation", GEMMA4_MOE, _ACTIVATIONS, '"tanh")', '"none")', at=_AT_ACTIVATION
    ),
    "expert_not_clamped": Mutant(
        "Activation",
        GPT_OSS,
        _ACTIVATIONS,
        "if self.limit is None:",
        "if True:",
        at=_AT_ACTIVATION,
    ),
    "relu_not_squared": Mutant(
        "Activation", NEMOTRON, _ACTIVATIONS, "relu(x).square()", "relu(x)", at=_AT_ACTIVATION
    ),
    "expert_bias_dropped": Mutant(
        "Experts",
        GPT_OSS,
        _EXPERTS,
        "tensor[:, None]",
        'tensor[:, None] * (shard_id != "w2")',
        at=r".*experts\.\d\.down_proj, .*: output",
    ),
    "routing_weight_on_the_output": Mutant(
        "Experts",
        LLAMA4,
        _EXPERTS,
        "layer.apply_router_weight_on_input",
        "False",
        at=r".*experts\.\d\.gate_proj, .*: input",
    ),
    "routing_bias_ignored": Mutant(
        "Routing",
        GLM4,
        _ROUTING,
        "scores = scores + e_score_correction_bias.unsqueeze(0)",
        "pass",
        at=f"{_ROUTER}routing",
    ),
    "router_scale_ignored": Mutant(
        "Routing",
        GEMMA4_MOE,
        "vllm/model_executor/models/gemma4.py",
        "x = x * self.scale.to(x.dtype)",
        "pass",
        at=f".* before {_ROUTER}input",
    ),
    "latent_experts_routed_by_softmax": Mutant(
        "Routing",
        NEMOTRON,
        _ROUTING,
        "scores = gating_output.sigmoid()",
        "scores = gating_output.softmax(-1)",
        at=f"{_ROUTER}routing",
    ),
    "sinks_ignored": Mutant(
        "Attention",
        GPT_OSS,
        _ATTENTION,
        "logits_soft_cap, sinks",
        "logits_soft_cap, None",
        at=_AT_ATTENTION,
    ),
    "soft_cap_ignored": Mutant(
        "Attention",
        GEMMA2,
        _ATTENTION,
        "logits_soft_cap, sinks",
        "None, sinks",
        at=_AT_ATTENTION,
    ),
    "shared_cache_lacks_a_token": Mutant(
        "Attention",
        GEMMA4,
        _ATTENTION,
        "is_far = keys <= own - reach",
        "is_far = (keys <= own - reach) | ((keys == 0) & (own > 0) & self._shares_cache)",
        at=r".*\.2\.self_attn\.attn, .*: output",
    ),
    "image_attends_causally": Mutant(
        "Attention", GEMMA3, _ATTENTION, "images.get(request, [])", "[]", at=_AT_ATTENTION
    ),
    "decode_forgets_the_state": Mutant(
        "State",
        NEMOTRON,
        _SCANS,
        "if chunk.is_first else state",
        "if chunk.is_first or chunk.count == 1 else state",
        at=_AT_SCAN,
    ),
    "state_stored_in_bf16": Mutant(
        "State",
        QWEN3_5,
        _SCANS,
        "states[chunk.blocks[back]] = state",
        "states[chunk.blocks[back]] = state.bfloat16()",
        at=_AT_SCAN,
    ),
    "chunk_forgets_the_convolution": Mutant(
        "State",
        GRANITE,
        _SCANS,
        "if chunk.is_first else before",
        "if chunk.is_first or chunk.count > 1 else before",
        at=_AT_SCAN,
    ),
    "cache_hit_starts_without_its_state": Mutant(
        "Regime",
        GRANITE_WORKLOADS,
        "vllm/v1/worker/cpu/model_states/mamba_hybrid.py",
        "new_req_data.num_computed_tokens - 1",
        "-1",
        at=_AT_SCAN,
        workload="prefix",
    ),
    "rejected_drafts_stay_in_the_state": Mutant(
        "Regime",
        GRANITE_WORKLOADS,
        _SCANS,
        "states[chunk.blocks[rejected]]",
        "states[chunk.blocks[0]]",
        at=_AT_SCAN,
        workload="speculative",
    ),
}
