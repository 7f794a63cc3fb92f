"""The reference platform's loops for what is not quantized, beside torch's own operators.

An engine's speed over bf16 would not show that one has become slower, since both sides use them.
"""

from functools import partial

import pytest
import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

from brevitas_vllm.kernels.cpu import floats
from brevitas_vllm.numerics.bounds import bound_from, compare_relative

from . import machine
from .cases import ATTENTION_HEADS, DEVICE, DTYPE, REQUESTS
from .checks import error_share
from .models import MODELS, random_tensor

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="these loops serve only a CPU")

_KEYS, _BLOCK, _EPSILON = 1024, 16, 1e-5


@pytest.fixture
def beside_torch(beside_float):
    def time(call, function, *operands, **described):
        """`function` is torch's own, of these operands."""

        def in_dtype(dtype):
            return partial(function, *(x.to(dtype).contiguous() for x in operands))

        served, precise = (in_dtype(x)().flatten(1) for x in (DTYPE, torch.float64))
        distance = compare_relative(call().flatten(1), precise, bound_from(served, precise))
        described["error_share"] = error_share([("relative", distance)])
        beside_float(call, lambda name: in_dtype(machine.FLOATS[name]), ours=True, **described)

    return time


@pytest.mark.parametrize("tokens", REQUESTS)
def test_float_head(beside_torch, tokens):
    rows, columns = (MODELS["smollm2"][key] for key in ("vocab_size", "hidden_size"))
    x, weight = random_tensor(tokens, columns), random_tensor(rows, columns)
    work = weight.nbytes, tokens * weight.numel()
    beside_torch(partial(floats.float_linear, x, weight), linear, x, weight, work=work)


@pytest.mark.parametrize("tokens", REQUESTS)
def test_float_norm(beside_torch, tokens):
    columns = MODELS["smollm2"]["hidden_size"]
    x, weight = random_tensor(tokens, columns), random_tensor(columns)
    beside_torch(
        lambda: floats.rms_norm(x, None, weight, _EPSILON)[0],
        lambda x, weight: rms_norm(x, weight.shape, weight, _EPSILON),
        x,
        weight,
        calls=100,
    )


@pytest.mark.parametrize("tokens", REQUESTS)
def test_float_attention(beside_torch, tokens):
    """Each token is a request that decodes. torch's keys and values are not paged."""
    heads, kv_heads, size = ATTENTION_HEADS
    table = torch.randperm(tokens * _KEYS // _BLOCK).view(tokens, -1)
    cache = torch.randn(table.numel(), kv_heads, _BLOCK, 2 * size).to(DTYPE)
    query, out = torch.randn(2, tokens, heads, size).to(DTYPE)
    batch = floats.DecodeBatch.of(torch.full((tokens,), -1), torch.full((tokens,), _KEYS), table)

    def call():
        floats.decode_attention(query, None, cache, batch, size**-0.5, None, out)
        return out

    halves = cache[table].transpose(1, 2).flatten(2, 3).chunk(2, -1)
    attend = partial(scaled_dot_product_attention, enable_gqa=True)
    beside_torch(call, attend, query[:, :, None], *halves)
