"""The loops for what is not quantized, against torch in float64 and vLLM's own norms."""

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from brevitas_vllm.kernels.cpu import floats
from brevitas_vllm.kernels.cpu.floats import DecodeBatch, can_attend, decode_attention

BF16 = torch.bfloat16


@pytest.fixture(autouse=True, params=[1, 2], ids=["1_thread", "2_threads"])
def _seeded(request):
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(threads)


def random(*shape):
    return torch.randn(shape).to(BF16)


def assert_rounded_once(actual, exact, size):
    """`size` is the sum of the terms' magnitudes, which bounds the error of a sum in float32."""
    assert (actual.dtype, actual.shape) == (BF16, exact.shape)
    assert ((actual.double() - exact).abs() <= 2**-8 * exact.abs() + 2**-18 * size).all()


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 7, 32, 33])
@pytest.mark.parametrize(("rows", "columns"), [(1, 16), (5, 80), (333, 576), (40, 24), (300, 8192)])
def test_a_linear_layer_is_rounded_once(tokens, rows, columns):
    x, weight = random(1, tokens, 2 * columns)[..., ::2], random(rows, columns)
    for bias in None, random(2 * rows)[::2]:
        own = None if bias is None else bias.double()
        size = linear(x.double().abs(), weight.double().abs()) + 1
        exact = linear(x.double(), weight.double(), own)
        assert_rounded_once(floats.float_linear(x, weight, bias), exact, size)


def test_torch_keeps_any_other_linear_layer():
    x, weight = random(3, 64), random(64, 64)
    for own in (x.float(), weight.float()), (x, weight.T), (x[:0], weight):
        assert torch.equal(floats.float_linear(*own), linear(*own))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        floats.float_linear(x[:, :32], weight)


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
@pytest.mark.parametrize("shape", [(1, 576), (1, 5, 3, 72), (4, 8192)])
def test_a_norm_rounds_where_vllms_own_does(shape, size):
    from vllm import ir

    x, residual = (size * random(*shape, 2)).unbind(-1)
    weight, epsilon = random(shape[-1]), 1e-6
    assert floats.can_normalize(x, weight)
    plain = ir.ops.rms_norm.impls["native"].impl_fn(x, weight, epsilon)
    fused, total = ir.ops.fused_add_rms_norm.impls["native"].impl_fn(x, residual, weight, epsilon)
    assert torch.equal(floats.rms_norm(x, residual, weight, epsilon)[1], total)
    for own, expected in (None, plain), (residual, fused):
        actual = floats.rms_norm(x, own, weight, epsilon)[0]
        # The sum of squares has another order, which moves a value that lies next to a tie.
        assert (actual != expected).float().mean() < 0.005
        torch.testing.assert_close(actual, expected, rtol=2**-6, atol=0)


class Paged:
    """Requests of these lengths in a cache whose blocks are shuffled, and otherwise hold NaN."""

    def __init__(self, lengths, heads, kv_heads, size, block_size):
        width = -(-max(lengths) // block_size)
        self.table = torch.randperm(len(lengths) * width).view(-1, width)
        self.cache = torch.full((self.table.numel(), kv_heads, block_size, 2 * size), torch.nan)
        self.cache = self.cache.to(BF16)
        self.entries = [random(length, kv_heads, 2 * size) for length in lengths]
        slots = []
        for blocks, entries in zip(self.table, self.entries, strict=True):
            at = torch.arange(len(entries))
            block, offset = blocks[at // block_size], at % block_size
            self.cache[block[:-1], :, offset[:-1]] = entries[:-1]
            slots.append(block[-1] * block_size + offset[-1])
        self.slots, self.lengths = torch.stack(slots), torch.tensor(lengths)
        # As in a model, the three are parts of one layer's output.
        key, value = torch.stack([each[-1] for each in self.entries]).chunk(2, -1)
        fused = torch.cat([4 * random(len(lengths), heads, size), key, value], 1)
        self.query, *self.new = fused.split([heads, kv_heads, kv_heads], 1)

    def attend(self, window=None, *, writes=True):
        batch, out = DecodeBatch.of(self.slots, self.lengths, self.table), random(*self.query.shape)
        assert can_attend(self.query, self.cache, batch)
        new = self.new if writes else None
        decode_attention(self.query, new, self.cache, batch, 0.2, window, out)
        return out

    def exact(self, window):
        outputs = []
        for query, entries in zip(self.query, self.entries, strict=True):
            key, value = entries[-(window or 0) :].double().transpose(0, 1).chunk(2, -1)
            own = query.double()[:, None]
            outputs.append(
                scaled_dot_product_attention(own, key, value, scale=0.2, enable_gqa=True)
            )
        return torch.stack(outputs)[:, :, 0]


@pytest.mark.parametrize("window", [None, 1, 21])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"),
    [(9, 3, 64, 16), (2, 2, 16, 16), (14, 2, 80, 80), (2, 1, 512, 1)],
)
def test_attention_is_rounded_once(heads, kv_heads, size, block_size, window):
    paged = Paged([1, 16, 17, 300], heads, kv_heads, size, block_size)
    # An error in a score multiplies a value, and the scores are as large as 100.
    assert_rounded_once(written := paged.attend(window), paged.exact(window), 20)
    # A layer that shares another's cache finds this step's keys there.
    assert torch.equal(paged.attend(window, writes=False), written)


def test_attention_touches_nothing_outside_the_cache():
    paged = Paged([20, 20, 20, 20], 2, 1, 32, 16)
    paged.table[0, 0], paged.table[1, 1], paged.lengths[2] = 1 << 30, -1, 1 << 30
    paged.slots[0], paged.slots[1] = 1 << 40, -1
    assert paged.attend().isnan().all((1, 2)).tolist() == [True, True, True, False]


def test_attention_passes_on_a_nan():
    paged = Paged([40, 40], 2, 1, 32, 16)
    paged.cache[paged.table[0, 1], 0, 3, 0] = torch.nan
    assert paged.attend().isnan().all((1, 2)).tolist() == [True, False]
