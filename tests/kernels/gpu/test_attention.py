"""The attention kernels and their bound, against Brevitas' own attention."""

from dataclasses import replace

import pytest
import torch
from brevitas.graph.calibrate import calibration_mode
from brevitas.nn import QuantScaledDotProductAttention
from brevitas.quant import Uint8ActPerTensorFloat

from brevitas_vllm.kernels.attention import (
    AttentionShape,
    PortableAttention,
    attention_fault,
    sample_batch,
)
from brevitas_vllm.kernels.gpu.attention import TritonAttention
from brevitas_vllm.numerics.softmax_bound import softmax_bound
from tests.kernels.gpu.conftest import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
PLAIN = AttentionShape(6, 2, 32, None, torch.bfloat16, DEVICE, False)
SHAPES = {
    "grouped": PLAIN,
    "window": replace(PLAIN, sliding_window=20, caches_codes=True),
    "float16": replace(PLAIN, heads=1, kv_heads=1, head_size=24, dtype=torch.float16),
}


def brevitas_attention(dtype, bits=8):
    """Only its softmax is quantized."""
    off = dict.fromkeys(("q_scaled_quant", "k_transposed_quant", "v_quant"))
    softmax = Uint8ActPerTensorFloat.let(bit_width=bits)
    module = QuantScaledDotProductAttention(attn_output_weights_quant=softmax, **off).to(dtype)
    with torch.no_grad(), calibration_mode(module):
        module(*torch.randn(3, 1, 2, 9, 16, dtype=dtype))
    return module.eval().requires_grad_(False)


@pytest.mark.parametrize("kind", [PortableAttention, TritonAttention])
@pytest.mark.parametrize("name", SHAPES)
def test_a_kernel_gives_what_brevitas_does(kind, name):
    shape = SHAPES[name]
    brevitas = brevitas_attention(shape.dtype)
    kernel, (query, batch) = kind(shape, brevitas.attn_output_weights_quant), sample_batch(shape)
    assert attention_fault(kernel, query, batch) is None
    output = torch.empty_like(query)
    kernel(query, batch, output)
    for rows, (*operands, visible) in kernel.requests(query, batch):
        theirs = brevitas(*operands, visible, scale=1.0, enable_gqa=True)
        expected, allowed = softmax_bound(*operands, visible, kernel.softmax)
        assert ((theirs - expected).abs() <= allowed).all()
        assert (output[rows].transpose(0, 1) == theirs).float().mean() > 0.95


@pytest.mark.parametrize("kind", [PortableAttention, TritonAttention])
def test_under_batch_invariance_a_query_has_the_same_bits_in_any_chunk(kind, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    shape = replace(PLAIN, sliding_window=90)
    kernel = kind(shape, brevitas_attention(shape.dtype).attn_output_weights_quant)
    query, batch = sample_batch(shape, [(24, 200)])
    kernel(query, batch, whole := torch.empty_like(query))
    for count in 1, 7:
        starts = batch.query_start_loc.new_tensor([0, count])
        chunk = replace(batch, query_start_loc=starts, max_query_len=count)
        kernel(query[-count:], chunk, own := torch.empty_like(query[-count:]))
        assert torch.equal(own, whole[-count:])


def test_freed_blocks_and_padded_requests_are_not_read():
    shape = replace(PLAIN, sliding_window=8)
    query, batch = sample_batch(shape, [(2, 40), (0, 0)])
    batch.kv_cache[batch.block_table[0, 0]] = batch.kv_cache[batch.block_table[1]] = torch.nan
    # The cache's dimensions lie in another order in memory, as some of vLLM's layouts have them.
    batch = replace(batch, kv_cache=batch.kv_cache.transpose(1, 2).contiguous().transpose(1, 2))
    softmax = brevitas_attention(shape.dtype).attn_output_weights_quant
    for kind in PortableAttention, TritonAttention:
        assert attention_fault(kind(shape, softmax), query, batch) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_bound_tells_8_bits_from_9(dtype):
    shape = replace(PLAIN, dtype=dtype)
    eight, nine = (brevitas_attention(dtype, bits).attn_output_weights_quant for bits in (8, 9))

    class Finer(PortableAttention):
        def __call__(self, *arguments):
            PortableAttention(shape, nine)(*arguments)

    assert "not those that the softmax's codes give" in attention_fault(
        Finer(shape, eight), *sample_batch(shape)
    )
