"""The activation quantizers and rotations that the plugin chooses, beside an RMS norm.

A norm is the float op that stands where they do, and it too reads each row and writes it again.
"""

from functools import partial

import pytest
import torch
from torch.nn.functional import rms_norm

from brevitas_vllm.kernels.choice import choose_quantizer, choose_rotation
from brevitas_vllm.numerics.bounds import compare_relative, exactly, transform_bound
from brevitas_vllm.numerics.sharding import Shard

from . import machine
from .cases import DEVICE, DTYPE, QUANTIZERS, ROTATIONS, TOKENS
from .checks import error_share
from .oracles import brevitas_layer

pytestmark = pytest.mark.filterwarnings("ignore")
# A call on a few tokens takes microseconds, so a round makes calls for this many tokens.
_TOKENS_PER_ROUND = 64


def _norm(x, name):
    x = x.to(machine.FLOATS[name])
    return partial(rms_norm, x, x.shape[1:], torch.ones_like(x[0]), 1e-5)


@pytest.fixture
def beside_norm(beside_float, tokens):
    def time(call, x, **described):
        calls = max(machine.CALLS, _TOKENS_PER_ROUND // tokens)
        beside_float(call, partial(_norm, x), calls=calls, ours=True, chosen=True, **described)

    return time


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("scheme", QUANTIZERS)
def test_quantizer(beside_norm, scheme, tokens):
    case = QUANTIZERS[scheme]
    x = torch.randn(tokens * case.rows_per_token, case.columns, device=DEVICE).to(DTYPE)
    brevitas, scale = brevitas_layer(case.preset, 1, case.columns, **case.changes).input_quant, None
    if not case.spec.dynamic:
        brevitas.train()(x[None])
        scale = brevitas.eval()(x[None]).scale
    shard = Shard(case.columns)
    quantizer = choose_quantizer(case.spec, shard, DTYPE, x.device)(case.spec, shard, None)
    quantizer.with_values = case.with_values
    call = partial(quantizer, x, scale, None)
    wrong = call().dequantize() != brevitas(x[None]).value[0]
    share = error_share([("quantized values'", exactly(wrong.sum(1)))])
    beside_norm(call, x, kernel=quantizer.name, error_share=share)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("scheme", ROTATIONS)
def test_rotation(beside_norm, scheme, tokens):
    hadamard = pytest.importorskip("brevitas.graph.hadamard")
    spec, columns = ROTATIONS[scheme]
    x = torch.randn(tokens, columns, device=DEVICE).to(DTYPE)
    stored, _ = hadamard.get_hadK(spec.size)
    kernel = choose_rotation(spec, x.new_ones(1, 1) if stored is None else stored.to(x), columns)
    expected = hadamard.matmul_hadU(x.float().view(-1, spec.size)).view_as(x)
    distance = compare_relative(kernel(x), expected, transform_bound(spec, DTYPE))
    share = error_share([("relative", distance)])
    beside_norm(partial(kernel, x), x, kernel=kernel.name, error_share=share)
