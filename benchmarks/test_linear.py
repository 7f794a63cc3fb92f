"""Each kernel, with its activation quantizer, beside the float layers."""

import pytest
import torch
from torch.nn.functional import linear

from brevitas_vllm.kernels.base import values_of
from brevitas_vllm.numerics.activations import quantize
from brevitas_vllm.numerics.bounds import output_bound

from .layers import DTYPE, FLOATS, SCHEMES, kernels_for, out_of_cache, random_weight

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=5)


# Fixtures of module scope make pytest time each kernel soon after the float layers it is held to.
@pytest.fixture(scope="module", params=[4096, 576])
def size(request):
    """Llama 8B's hidden size, and SmolLM2-135M's, where the cost of a call shows."""
    return request.param


@pytest.fixture(scope="module", params=[1, 16, 256])
def tokens(request):
    return request.param


@pytest.mark.parametrize("name", FLOATS)
def test_float(timed, size, tokens, name):
    layers = out_of_cache(torch.nn.Linear(size, size, bias=False, dtype=FLOATS[name]))
    x = torch.randn(tokens, size).to(FLOATS[name])
    timed(name, lambda: next(layers)(x))


@pytest.mark.parametrize(
    ("name", "kernel"),
    [(name, kernel) for name, scheme in SCHEMES.items() for kernel in kernels_for(scheme)],
)
def test_kernel(timed, size, tokens, name, kernel):
    scheme = SCHEMES[name]
    weight, x = random_weight(scheme.weight, size, size), torch.randn(tokens, size).to(DTYPE)
    layer = kernel(weight, scheme.input)

    def operand():
        return quantize(x, scheme.input) if scheme.input else x

    values, decoded = values_of(operand()), weight.decode()
    bound = output_bound(values, decoded, None, scheme)
    distances = bound.judge(layer(operand(), None), linear(values, decoded))
    assert all(distance.ok for distance in distances.values()), distances

    layers = out_of_cache(layer)
    timed(f"{name} on {kernel.name}", lambda: next(layers)(operand(), None))
