"""The bookkeeping operators that vLLM's CPU model runner expects, in plain torch.

A request has a `row` in the batch and a lasting `slot` in the runner's state; `slots` maps the
one to the other. `starts` holds where each row's tokens begin in the batch.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..vllm_compat.contracts.reference_platform import BIND_MEMORY, RUNNER_OPERATORS
from ..vllm_compat.operators import implement


def _requests(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int, int]]:
    """Row, slot, first token and number of tokens of each request in the batch."""
    edges = starts.tolist()
    for row, slot in enumerate(slots.tolist()):
        yield row, slot, edges[row], edges[row + 1] - edges[row]


def gather_block_table(
    table: Tensor, output: Tensor, slots: Tensor, num_blocks: Tensor, padded_rows: int
) -> None:
    for row, slot in enumerate(slots.tolist()):
        output[row, : num_blocks[slot]] = table[slot, : num_blocks[slot]]


def compute_slot_mapping(
    table: Tensor,
    mapping: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    mapping.fill_(padding)
    if not enabled:
        return
    for _, slot, first, count in _requests(slots, starts):
        at = positions[first : first + count]
        blocks = table[slot, at // block_size].long()
        mapping[first : first + count] = blocks * block_size + at % block_size


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_tokens: Tensor,
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
) -> None:
    for _, slot, first, count in _requests(slots, starts):
        ahead = tokens[slot, computed[slot] : prefill_len[slot]]
        if len(ahead):
            input_ids[first : first + count] = ahead[:count]
            next_tokens[0, slot] = ahead[count] if count < len(ahead) else 0


def prepare_pos_seq_lens(
    slots: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    seq_lens.zero_()
    for row, slot, first, count in _requests(slots, starts):
        positions[first : first + count] = computed[slot] + torch.arange(count)
        seq_lens[row] = computed[slot] + count


def prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    delta: Tensor,
    slots: Tensor,
    starts: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
) -> None:
    by_slot = prefill_positions.unflatten(0, (-1, len(positions)))
    for _, slot, first, count in _requests(slots, starts):
        at = computed[slot] + torch.arange(count)
        in_prompt = computed[slot] < prefill_len[slot]
        positions[:, first : first + count] = (
            by_slot[slot][:, at] if in_prompt else at + delta[slot]
        )


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    logit_starts: Tensor,
    num_logits: int,
    num_new_tokens: int,
) -> Tensor:
    rows = len(slots)
    assert num_logits == rows, "vLLM's CPU runner passes no drafts; `speculation.py` adds them"
    last = starts[1 : rows + 1].long() - 1
    decoding = seq_lens[:rows] > prefill_len[slots]
    input_ids[last[decoding]] = last_sampled[slots[decoding], 0].to(input_ids.dtype)
    return last


def post_update(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total_len: Tensor,
) -> None:
    if starts is None:
        starts = slots.new_zeros(len(slots) + 1)
    for row, slot, _, count in _requests(slots, starts):
        if slot < 0:
            continue
        for token in sampled[row, : num_sampled[row]].tolist():
            # The token that reaches the length limit does not fit in `tokens`, and is never read.
            tokens[slot, total_len[slot] : total_len[slot] + 1] = token
            last_sampled[slot] = token
            total_len[slot] += 1
            if token_counts is not None:
                token_counts[slot, token] += 1
        computed[slot] += count - num_rejected[row]


def get_prompt_logprobs_token_ids(
    num_tokens: int, starts: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for _, slot, first, count in _requests(slots, starts):
        following = tokens[slot, computed[slot] + 1 :][:count]
        targets[first : first + len(following)] = following
    return targets


def gumbel_sample(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    scores = logits.to(torch.float64, copy=True)
    for row, slot in enumerate(slots.tolist()):
        if temperature[slot] > 0:
            if apply_temperature:
                scores[row] /= temperature[slot]
            # Noise follows from the request's seed and position, whatever else is in the batch.
            random = np.random.default_rng([int(seeds[slot]) % 2**64, int(positions[row])])
            scores[row] += torch.from_numpy(random.gumbel(size=scores.shape[1]))
    return scores.argmax(dim=1)


def apply_logit_bias(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_restore: Tensor,
    stops: Tensor,
    check_all_masked: bool,
) -> None:
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if num_allowed[slot]:
            banned = torch.ones_like(row, dtype=torch.bool)
            banned[allowed[slot, : num_allowed[slot]]] = False
            row[banned] = -torch.inf
        row[biased[slot, : num_biased[slot]]] += biases[slot, : num_biased[slot]]
        if position + 1 < min_lens[slot]:
            no_stops = row.index_fill(0, stops[slot, : num_stops[slot]].long(), -torch.inf)
            if not (check_all_masked and may_restore[slot] and no_stops.max() == -torch.inf):
                row.copy_(no_stops)


_OPS = (
    apply_logit_bias,
    combine_sampled_and_draft_tokens,
    compute_slot_mapping,
    gather_block_table,
    get_prompt_logprobs_token_ids,
    gumbel_sample,
    post_update,
    prepare_mrope_positions,
    prepare_pos_seq_lens,
    prepare_prefill_inputs,
)


@cache
def install() -> None:
    """Stand in for the compiled operators, under the names that vLLM calls."""
    for op in _OPS:
        implement(RUNNER_OPERATORS[op.__name__], op)
    implement(BIND_MEMORY, lambda memory_nodes: None)
