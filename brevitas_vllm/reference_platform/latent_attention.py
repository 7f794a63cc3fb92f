"""vLLM's own MLA for a CPU, with its one compiled operator in plain torch."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl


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
