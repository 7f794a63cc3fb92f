"""Attention with a quantized softmax, on the kernel that the plugin chooses, beside torch's own."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from brevitas_vllm.kernels.attention import AttentionShape, sample_batch
from brevitas_vllm.kernels.choice import choose_attention
from brevitas_vllm.numerics.activations import quantize
from brevitas_vllm.numerics.bounds import closest
from brevitas_vllm.numerics.softmax_bound import softmax_bound
from brevitas_vllm.numerics.specs import ActivationSpec, IntFormat

from . import machine
from .cases import ATTENTION_BATCHES, ATTENTION_HEADS, DEVICE, DTYPE
from .checks import error_share

# For each scheme, whether the cache holds one-byte codes.
_CACHES = {"float_cache": False, "fp8_cache": True}
_SOFTMAX = ActivationSpec(IntFormat(8, signed=False), "tensor")
# The bound takes several float64 copies of the scores, so only a request's last queries get one.
_CHECKED = 16


def _served_softmax(scale, x):
    return quantize(x.flatten(0, -2), _SOFTMAX, scale).dequantize().view(x.shape)


def _plain_softmax(scale, x):
    return (x / scale).round().clamp(0, 255) * scale


def _keys_and_values(batch):
    """Each is [requests, KV heads, length, head size]. All requests have the same length."""
    blocks = batch.kv_cache[batch.block_table.long()]
    halves = blocks.transpose(1, 2).flatten(2, 3).chunk(2, -1)
    if batch.decoded is None:
        return halves
    return [table[codes.long()] for table, codes in zip(batch.decoded, halves, strict=True)]


def _distances(output, query, key, value, softmax):
    """All are [requests, heads, tokens, head size]. The first request and the last are checked."""
    positions = torch.arange(key.shape[2], device=DEVICE)
    last = slice(-min(query.shape[2], _CHECKED), None)
    visible = positions[last, None] >= positions
    for at in {0, len(query) - 1}:
        expected, allowed = softmax_bound(query[at, :, last], key[at], value[at], visible, softmax)
        error = (output[at, :, last] - expected).abs()
        yield "worst case", closest(error.flatten(1), allowed.flatten(1))


def _float_call(operands, name):
    query, key, value = (x.to(machine.FLOATS[name]).contiguous() for x in operands)
    options = {"is_causal": query.shape[2] > 1, "scale": 1.0, "enable_gqa": True}
    return partial(scaled_dot_product_attention, query, key, value, **options)


@pytest.mark.parametrize("shape", ATTENTION_BATCHES)
@pytest.mark.parametrize("scheme", _CACHES)
def test_attention(beside_float, scheme, shape):
    requests = ATTENTION_BATCHES[shape]
    sizes = AttentionShape(*ATTENTION_HEADS, None, DTYPE, DEVICE, _CACHES[scheme])
    scale = torch.tensor(1 / 255, dtype=DTYPE, device=DEVICE)
    kernel = choose_attention(sizes, partial(_served_softmax, scale))
    query, batch = sample_batch(sizes, requests)
    call = partial(kernel, query, batch, output := torch.full_like(query, torch.nan))
    call()
    output, query = (x.unflatten(0, (len(requests), -1)).transpose(1, 2) for x in (output, query))
    operands = query, *_keys_and_values(batch)
    share = error_share(_distances(output, *operands, partial(_plain_softmax, scale)))
    described = {"kernel": kernel.name, "chosen": True, "error_share": share}
    beside_float(call, partial(_float_call, operands), ours=True, **described)
