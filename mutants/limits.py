"""Faults that show only at an engine's limits, or in the rest of a request's life.

The default `verify` of a tiny model with 16,384 positions must catch each.
"""

from .mutant import Mutant, followed_by
from .regimes import ROTARY, RUNNER, WORKER

# These are no cases of the suite, whose models are shorter. Each has the type of its model.
LLAMA, MISTRAL = "verify-llama", "verify-mistral"
VERIFIED = {LLAMA: "llama", MISTRAL: "mistral"}
LONG_MODEL = {"max_position_embeddings": 1 << 14}

_OPS, _PROCESSORS = "reference_platform/runner_ops.py", f"{WORKER}logits_processors.py"
_ROTARY_FILE = "vllm/model_executor/layers/rotary_embedding/base.py"
_POSITIONS = "t = torch.arange(self.max_position_embeddings, dtype=torch.float)"
_ATTENTION = r".*\.0\.self_attn\.attn, .*: output"
_SAMPLER = "sampler, .*: result, "
_GREEDY = f"{_SAMPLER}greedy tokens that are not the likeliest"


def _in(workload: str, file: str, old: str, new: str, at: str) -> Mutant:
    # vLLM runs a llama on transformers' own layers, and a mistral on its own.
    case = MISTRAL if file.startswith("vllm/model_executor/") else LLAMA
    return Mutant("Limit", case, file, old, new, at=at, workload=workload)


LIMIT_MUTANTS: dict[str, Mutant] = {
    "rotary_positions_in_13_bits": _in(
        "longest",
        _ROTARY_FILE,
        _POSITIONS,
        f"{_POSITIONS} % 8192",
        f"{ROTARY}.* from position 8192 on",
    ),
    "rotary_table_ends_early": _in(
        "longest",
        _ROTARY_FILE,
        _POSITIONS,
        f"{_POSITIONS}.clamp(max=self.max_position_embeddings - 3)",
        f"{ROTARY}.*position 16382,",
    ),
    "block_table_has_512_entries": _in(
        "longest",
        f"{WORKER}block_table.py",
        "self.block_tables_np[i][req_index, start:end] = block_ids",
        "self.block_tables_np[i][req_index, start:end] = block_ids\n"
        "            self.block_tables_np[i][req_index, 512:] = block_ids[0]",
        _ATTENTION,
    ),
    "decode_drops_a_split_of_keys": _in(
        "longest",
        "kernels/cpu/loops/decode_attention.py",
        "if job.window else 0",
        "if job.window else 512 * (length > 12000)",
        _ATTENTION,
    ),
    "cache_offset_overflows": _in(
        "full",
        _OPS,
        "= blocks * block_size + at % block_size",
        "= (blocks * block_size + at % block_size) % 2**17",
        _ATTENTION,
    ),
    "logits_of_128_requests_at_most": _in(
        "full",
        RUNNER,
        *followed_by(
            "r]:\n        sample_hidden_states = hidden_states[input_batch.logits_indices]",
            "sample_hidden_states[128:] = sample_hidden_states[0]",
        ),
        "logits, .*: output",
    ),
    "last_slot_is_out_of_range": _in(
        "full",
        _OPS,
        "last_sampled[slots[decoding], 0]",
        "last_sampled[slots[decoding].clamp_min(1), 0]",
        "tokens, .*: call, other tokens than were scheduled",
    ),
    "activation_misses_a_full_steps_last_row": _in(
        "full",
        "vllm/model_executor/layers/activation.py",
        "return F.silu(x[..., :d]) * x[..., d:]",
        "return F.silu(x[..., :d]) * x[..., d:] * (torch.arange(len(x)) < 2047)[:, None]",
        r"the activation before model\.layers\.0\.mlp\.down_proj.*in a step of 2048",
    ),
    "late_blocks_of_an_answer_are_one": _in(
        "decoded",
        RUNNER,
        "req_index, req_new_block_ids, overwrite=False",
        "req_index, [[0]] if 128 < num_computed_tokens - self.req_states.prompt_len_np[req_index]"
        " else req_new_block_ids, overwrite=False",
        _ATTENTION,
    ),
    "penalties_count_the_last_128_tokens": _in(
        "decoded",
        _PROCESSORS,
        "start = prompt_len if max_len is None else max(prompt_len, total_len - max_len)",
        "start = max(prompt_len, total_len - (128 if max_len is None else max_len))",
        f"{_GREEDY}, under frequency_penalty",
    ),
    "slot_keeps_its_allowed_tokens": _in(
        "reused", _PROCESSORS, "self.num_allowed_token_ids_np[req_idx] = 0", "pass", _GREEDY
    ),
    "slot_keeps_its_bad_words": _in(
        "reused", _PROCESSORS, "self.bad_words[req_idx] = None", "pass", _GREEDY
    ),
    "slot_keeps_its_bias": _in(
        "reused", _PROCESSORS, "self.num_logit_bias_np[req_idx] = 0", "pass", _GREEDY
    ),
    "slot_keeps_its_penalty": _in(
        "reused",
        _PROCESSORS,
        "self.frequency_penalty[req_idx] = frequency",
        "self.frequency_penalty[req_idx] = frequency or self.frequency_penalty[req_idx]",
        _GREEDY,
    ),
    "samples_share_a_seed": _in(
        "reused",
        "vllm/v1/engine/parallel_sampling.py",
        "seed + index",
        "seed",
        f"{_SAMPLER}unlikeliness of equal samples",
    ),
    "stop_token_is_seen_a_step_late": _in(
        "reused",
        "vllm/v1/core/sched/utils.py",
        "if last_token_id in sampling_params.stop_token_ids_set:",
        "if request.all_token_ids[-2] in sampling_params.stop_token_ids_set:",
        f"{_SAMPLER}answers that end at the wrong token",
    ),
    "repetition_raises_negative_logits": _in(
        "penalized",
        _PROCESSORS,
        "seen_logits * repetition,",
        "seen_logits / repetition,",
        f"{_GREEDY}, under repetition_penalty",
    ),
    "repetition_ignores_the_prompt": _in(
        "penalized",
        _PROCESSORS,
        "prompt_ids.append(prompt + offset)",
        "prompt_ids.append(prompt[:0])",
        f"{_GREEDY}, under repetition_penalty",
    ),
    "presence_counts_each_use": _in(
        "penalized",
        _PROCESSORS,
        "\n        flat_logits[output_ids_flat] -= frequency * counts + presence",
        "\n        flat_logits[output_ids_flat] -= (frequency + presence) * counts",
        f"{_GREEDY}, under .*presence_penalty",
    ),
    "logit_bias_is_halved": _in(
        "penalized",
        _PROCESSORS,
        "list(logit_bias.values()),",
        "[bias / 2 for bias in logit_bias.values()],",
        f"{_GREEDY}, under .*logit_bias",
    ),
    "bad_words_have_two_tokens_at_most": _in(
        "penalized",
        _PROCESSORS,
        "max(map(len, bad_words)) - 1",
        "1",
        f"{_SAMPLER}(tokens that are not allowed|greedy .*), under .*bad_words",
    ),
    "min_tokens_is_one_too_many": _in(
        "penalized",
        _PROCESSORS,
        "min_len = prompt_len + min_tokens",
        "min_len = prompt_len + min_tokens + 1",
        f"{_GREEDY}, under .*min_tokens",
    ),
    "later_chunks_score_the_first_tokens": _in(
        "penalized",
        _OPS,
        "tokens[slot, computed[slot] + 1 :][:count]",
        "tokens[slot, 1:][:count]",
        f"{_SAMPLER}the prompt's log-probabilities",
    ),
}
