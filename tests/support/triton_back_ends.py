"""A worker extension that computes attention and experts with vLLM's own Triton kernels.

They run in Triton's interpreter, which has no bfloat16. Only the calls to them are ours.
"""

import os

import torch
import triton.language as tl
from torch.nn.functional import silu
from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

from brevitas_vllm.recorder import Recorder
from brevitas_vllm.reference_platform.attention import ReferenceAttention
from brevitas_vllm.reference_platform.experts import ReferenceExperts
from brevitas_vllm.reference_platform.platform import ReferencePlatform

TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 512, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}


def attend(self, layer, query, key, value, kv_cache, batch, output, **_):
    slots, size = batch.slot_mapping, kv_cache.shape[2]
    kv_cache[slots // size, :, slots % size] = torch.cat([key, value], -1)
    unified_attention(
        query,
        *kv_cache.transpose(1, 2).chunk(2, -1),
        output,
        cu_seqlens_q=batch.query_start_loc,
        max_seqlen_q=batch.max_query_len,
        seqused_k=batch.seq_lens,
        max_seqlen_k=batch.max_seq_len,
        softmax_scale=self.scale,
        causal=True,
        window_size=(self._window - 1, 0) if self._window else (-1, -1),
        block_table=batch.block_table_tensor,
        softcap=0,
        alibi_slopes=self._slopes,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
    )
    print("vLLM's Triton attention ran, with", os.environ["TRITON_F32_DEFAULT"])
    return output


def grouped_matmul(x, weight, topk_ids, topk_weights):
    output = x.new_empty(*topk_ids.shape, weight.shape[1])
    padded = torch.tensor([topk_ids.numel() * TILES["BLOCK_SIZE_M"]], dtype=torch.int32)
    invoke_fused_moe_triton_kernel(
        *(x, weight, output, None, None, topk_weights, None, topk_ids.flatten(), padded),
        mul_routed_weight=topk_weights is not None,
        top_k=topk_ids.numel() // len(x),
        config=TILES,
        compute_type=tl.float32 if x.dtype == torch.float32 else tl.float16,
        **dict.fromkeys(("use_fp8_w8a8", "use_int8_w8a8", "per_channel_quant"), False),
        **dict.fromkeys(("use_int8_w8a16", "use_int4_w4a16"), False),
    )
    return output


def run_experts(self, layer, x, topk_weights, topk_ids, **_):
    gate, up = grouped_matmul(x, layer.w13_weight, topk_ids, None).flatten(0, 1).chunk(2, 1)
    print("vLLM's Triton experts ran")
    return grouped_matmul(silu(gate) * up, layer.w2_weight, topk_ids, topk_weights).sum(1)


class OnTritonBackend(Recorder):
    """The whole of vLLM's Triton back end, with its metadata and its own writes to the cache."""

    def init_worker_extension(self):
        name = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
        torch.cuda.get_device_capability = lambda *_: (9, 0)
        ReferencePlatform.has_device_capability = classmethod(lambda *_: True)
        ReferencePlatform.get_attn_backend_cls = classmethod(lambda *_, **__: name)
        Recorder.init_worker_extension(self)


class OnTriton(Recorder):
    def init_worker_extension(self):
        ReferenceAttention.forward, ReferenceExperts.apply = attend, run_experts
        Recorder.init_worker_extension(self)
