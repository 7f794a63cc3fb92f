"""vLLM's own MLA for a CPU, with its compiled operators in plain torch."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl

from ..vllm_compat.contracts.reference_platform import (
    GATHER_CONTEXT,
    GATHER_CONTEXT_ON_CPU,
    MERGE_STATES,
    MERGE_STATES_IN_TORCH,
)


class ReferenceMLABackend(CPUMLABackend):
    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any

    @staticmethod
    def get_impl_cls() -> type["ReferenceMLA"]:
        return ReferenceMLA


class ReferenceMLA(CPUMLAImpl):
    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[Tensor, None]:
        """Every head attends to the same latents, which are both the keys and the values."""
        queries, decode = torch.cat(q, dim=-1) if isinstance(q, tuple) else q, attn_metadata.decode
        outputs = []
        for query, blocks, length in zip(queries, decode.block_table, decode.seq_lens, strict=True):
            latents = kv_c_and_k_pe_cache[blocks].view(-1, query.shape[-1])[:length].float()
            attention = (query.float() @ latents.T * self.scale).softmax(dim=-1)
            outputs.append(attention @ latents[:, : self.kv_lora_rank])
        return torch.stack(outputs).to(queries.dtype), None


def gather_context(
    *,
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    seq_starts: Tensor,
    **_: Any,
) -> None:
    """Copies the latents of a prompt's earlier chunks out of the cache."""
    GATHER_CONTEXT_ON_CPU.get()(
        src_cache=src_cache,
        dst=dst,
        block_table=block_table,
        starts=seq_starts,
        cu_seq_lens=cu_seq_lens,
    )


@cache
def install() -> None:
    """vLLM has these for chunked prefill on a CPU, but uses them only on its own CPU platform."""
    merge = partial(
        MERGE_STATES_IN_TORCH.get(),
        output_lse=None,
        prefill_tokens_with_context=None,
        output_scale=None,
    )
    GATHER_CONTEXT.set(gather_context)
    MERGE_STATES.set(merge)
