"""Speculative decoding with n-gram drafts, which vLLM's model runner for a CPU lacks.

The scheduler, its rollback after a rejection and the sampler are vLLM's own. A draft is accepted if
the sampler draws that same token, so the answer has the model's distribution.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from .recurrent import recurrent_layers, roll_back


def propose(tokens: Sequence[int], shortest: int, longest: int, count: int) -> list[int]:
    """What followed the first earlier occurrence of the longest possible end of `tokens`."""
    for size in range(min(longest, len(tokens) - 1), shortest - 1, -1):
        for end in range(size, len(tokens)):
            if tokens[end - size : end] == tokens[-size:]:
                return list(tokens[end : end + count])
    return []


class NgramRunner(StandaloneCPUModelRunner):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        if vllm_config.parallel_config.pipeline_parallel_size > 1:
            raise NotImplementedError("The reference platform cannot speculate in a pipeline.")
        super().__init__(vllm_config, device)
        self._speculative = vllm_config.speculative_config
        self._request_ids: list[str] = []

    def prepare_inputs(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        """Each request gets logits for its last certain token and for each of its drafts."""
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        self._request_ids, drafts = batch.req_ids, scheduler_output.scheduled_spec_decode_tokens
        counts = torch.tensor([1 + len(drafts.get(request, ())) for request in batch.req_ids])
        ends = batch.query_start_loc[1:].tolist()
        for request, slot, end in zip(batch.req_ids, batch.idx_mapping, ends, strict=True):
            if own := drafts.get(request):
                last = int(self.req_states.last_sampled_tokens[slot])
                batch.input_ids[end - 1 - len(own) : end] = torch.tensor([last, *own])
        offsets = torch.cat([torch.arange(count) for count in counts.tolist()])
        edges = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
        return replace(
            batch,
            logits_indices=(torch.tensor(ends) - counts).repeat_interleave(counts) + offsets,
            expanded_idx_mapping=batch.idx_mapping.repeat_interleave(counts),
            expanded_local_pos=offsets.int(),
            cu_num_logits=edges,
            cu_num_logits_np=edges.numpy(),
        )

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        output, is_sampled, _ = super().sample(hidden_states, input_batch, grammar_output)
        counts = input_batch.cu_num_logits.diff()
        drawn = output.sampled_token_ids.flatten().split(counts.tolist())
        fed = input_batch.input_ids[input_batch.logits_indices].split(counts.tolist())
        accepted = [(d[:-1] == f[1:]).cumprod(0).sum() for d, f in zip(drawn, fed, strict=True)]
        # A request that is still in prefill samples nothing, and has no drafts.
        num_sampled = is_sampled * (1 + torch.stack(accepted).int())
        num_rejected = is_sampled * (counts - num_sampled)
        for layer in recurrent_layers(self.get_model()):
            roll_back(layer, num_rejected.tolist())
        tokens = torch.nn.utils.rnn.pad_sequence(list(drawn), batch_first=True)
        output = replace(
            output, sampled_token_ids=tokens, num_sampled=num_sampled, num_rejected=num_rejected
        )
        return output, num_sampled, num_rejected

    def _propose(self, slot: int, tokens: list[int], count: int) -> list[int]:
        config = self._speculative
        return propose(tokens, config.prompt_lookup_min, config.prompt_lookup_max, count)

    def take_draft_token_ids(self) -> DraftTokenIds:
        config, states, drafts = self._speculative, self.req_states, []
        for request in self._request_ids:
            slot = states.req_id_to_index[request]
            tokens = states.all_token_ids[slot, : states.total_len[slot]].tolist()
            drafts.append(self._propose(slot, tokens, config.num_speculative_tokens))
        return DraftTokenIds(self._request_ids, drafts)
