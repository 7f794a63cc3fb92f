"""Drafts from a whole model or from an EAGLE head, which vLLM's model runner for a CPU lacks.

vLLM's own code builds and loads the draft. It then runs on one request at a time, over all of its
tokens for each new draft token, so that there is no cache to keep in step with the target's.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from vllm.config import replace
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model
from vllm.v1.attention.backend import CommonAttentionMetadata

from .attention import MetadataBuilder
from .gaps import lacks
from .speculation import NgramRunner


class DraftModelRunner(NgramRunner):
    def _load_draft(self) -> Any:
        config = self._speculative
        if config.method == "eagle":
            from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

            return load_eagle_model(self.model, self.vllm_config)
        if config.method != "draft_model":
            raise lacks([f"the speculative method {config.method}"])
        # As on a GPU, vLLM finds the draft's own quantization config if it is given none.
        own = replace(self.vllm_config, model_config=config.draft_model_config, quant_config=None)
        return get_model(
            vllm_config=own, prefix="draft_model", load_config=config.draft_load_config
        )

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._draft = self._load_draft()
        self._attention = [x for x in self._draft.modules() if isinstance(x, AttentionLayerBase)]
        if not all(isinstance(layer, Attention) for layer in self._attention):
            raise lacks(["drafts with MLA or recurrent layers"])
        # For EAGLE: by slot, the target's last hidden state at each position.
        self._hidden_states: dict[int, dict[int, Tensor]] = {}

    def get_draft_model(self) -> Any:
        return self._draft

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if self._speculative.method == "eagle":
            slots = input_batch.idx_mapping.repeat_interleave(input_batch.query_start_loc.diff())
            places = zip(slots.tolist(), input_batch.positions.tolist(), strict=False)
            for (slot, position), row in zip(places, hidden_states, strict=False):
                self._hidden_states.setdefault(slot, {})[position] = row.clone()
        return super().sample(hidden_states, input_batch, grammar_output)

    def _run_draft(self, tokens: list[int], **inputs: Tensor) -> Any:
        """The tokens are one request, whose keys and values fill one block of a scratch cache."""
        count = len(tokens)
        positions, starts = torch.arange(count), torch.tensor([0, count])
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=torch.tensor([count]),
            num_reqs=1,
            num_actual_tokens=count,
            max_query_len=count,
            max_seq_len=count,
            block_table_tensor=torch.tensor([[0]]),
            slot_mapping=positions,
        )
        metadata = MetadataBuilder.from_common(common)
        with ExitStack() as undo:
            layer: Any
            for layer in self._attention:
                undo.callback(setattr, layer, "kv_cache", cache := layer.kv_cache)
                layer.kv_cache = cache.new_zeros(1, cache.shape[1], count, cache.shape[3])
            with set_forward_context(metadata, self.vllm_config, slot_mapping={}):
                return self._draft(input_ids=torch.tensor(tokens), positions=positions, **inputs)

    def _next_token(self, hidden_states: Tensor) -> int:
        return int(self._draft.compute_logits(hidden_states[-1:]).argmax())

    def _eagle_drafts(self, slot: int, tokens: list[int], count: int) -> list[int]:
        """EAGLE pairs each token with the hidden state before it."""
        known, drafts = self._hidden_states[slot], list[int]()
        # The target never ran on a prefix that it found in the cache. That only worsens the drafts.
        zeros = torch.zeros_like(next(iter(known.values())))
        states = torch.stack([known.get(position, zeros) for position in range(len(tokens) - 1)])
        for _ in range(count):
            output, following = self._run_draft(tokens[1:] + drafts, hidden_states=states)
            drafts.append(self._next_token(output))
            states = torch.cat([states, following[-1:]])
        return drafts

    @torch.inference_mode()
    def _propose(self, slot: int, tokens: list[int], count: int) -> list[int]:
        if len(tokens) <= self.req_states.prefill_len[slot]:  # It has sampled nothing yet.
            return []
        count = min(count, self._speculative.draft_model_config.max_model_len - len(tokens))
        if self._speculative.method == "eagle":
            return self._eagle_drafts(slot, tokens, count)
        drafts: list[int] = []
        for _ in range(count):
            drafts.append(self._next_token(self._run_draft(tokens + drafts)))
        return drafts
