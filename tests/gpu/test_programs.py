from dataclasses import replace
from functools import partial

import pytest
import torch
from brevitas.graph.hadamard import get_hadK, matmul_hadU
from torch.nn.functional import pad

from brevitas_vllm.kernels.gpu.hadamard import TritonHadamard
from brevitas_vllm.kernels.gpu.matmul import TritonDecode, TritonScaled
from brevitas_vllm.kernels.gpu.quantizer import TritonQuantizer
from brevitas_vllm.kernels.probe import matmul_fault
from brevitas_vllm.numerics.bounds import compare_relative, output_bound, transform_bound
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import Rotation, Scheme

from .. import kernel_layers
from ..fused_quantizers import QUANTIZER_CASES, check_quantizer
from ..kernel_layers import CASES

Layer = partial(kernel_layers.Layer, (TritonScaled, TritonDecode))
# The interpreter computes with NumPy, which warns of every overflow that a test asks for.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize("name", QUANTIZER_CASES)
@sixteen_bits
def test_the_fused_quantizer_gives_the_codes_of_brevitas(name, dtype):
    check_quantizer(TritonQuantizer, name, dtype)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_outputs_are_within_the_bound(name, dtype):
    layer = Layer(CASES[name], dtype)
    for tokens in (0, 1, 17, 67):
        layer.check(layer.random_input(tokens), torch.randn(37).to(dtype) if tokens > 1 else None)


@pytest.mark.parametrize("name", ["w8a8", "e4m3", "mxfp4"])
def test_many_tiles_and_the_probe(name):
    layer = Layer(replace(CASES[name], shard=Shard(288)), torch.bfloat16, 140)
    layer.check(layer.random_input(1200))
    for kernel in layer.kernels:
        assert matmul_fault(type(kernel), layer.packed, layer.case.input) is None


@pytest.mark.parametrize("name", ["w8a8", "e4m3", "mxfp4"])
@pytest.mark.parametrize("end", ["min_value", "max_value"])
def test_extreme_codes(name, end):
    case = replace(CASES[name], shard=Shard(288))
    layer = Layer(case, torch.bfloat16, code=getattr(case.weight.element, end))
    layer.check(layer.input(torch.tensor([[4.0], [-4.0]]).expand(-1, 288)))


def test_one_byte_codes_go_to_the_matrix_units():
    served = [n for n in CASES if len(Layer(CASES[n], torch.bfloat16).kernels) == 2]
    assert {"w8a8", "w8a8-static", "w8a8-shard", "odd-columns"} <= set(served)
    assert not {"w8a8-zero-points", "w8a8-groups", "w8a16"} & set(served)


@pytest.mark.parametrize("name", CASES)
def test_weights_are_kept_packed_and_once(name):
    layer = Layer(replace(CASES[name], shard=Shard(768)), torch.bfloat16)
    stored = layer.packed.packed, layer.packed.scale, layer.packed.zero_point
    assert layer.kernels
    for kernel in layer.kernels:
        held = sum(buffer.untyped_storage().nbytes() for buffer in kernel.buffers())
        assert held == sum(tensor.nbytes for tensor in stored if tensor is not None)


@pytest.mark.parametrize(
    "counts", [(1, 0, 0, 0, 1), (0, 40, 3, 0, 17), (0,) * 5, (70, 80, 90, 100, 5)]
)
@pytest.mark.parametrize("name", ["w4a16-ragged", "int3"])
def test_each_expert_takes_its_own_tokens(name, counts):
    layer = Layer(CASES[name], torch.bfloat16, 5 * 37)
    x, ends = layer.random_input(sum(counts) + 3), torch.tensor(counts).cumsum(0)
    *actual, unclaimed = layer.kernels[0](x, None, ends).split([*counts, 3])
    assert not unclaimed.any()
    for own, weight, output in zip(
        x.split([*counts, 3]), layer.weight.chunk(5), actual, strict=False
    ):
        if len(own):
            bound = output_bound(own, weight, None, Scheme(layer.case.weight))
            assert all(distance.ok for distance in bound.compare(output, own @ weight.T).values())


@pytest.mark.parametrize(
    ("spec", "columns"),
    [
        *((Rotation(size), 256) for size in (2, 16, 32, 128, 256)),
        (Rotation(4096), 8192),
        (Rotation(24, 12), 48),
        (Rotation(192, 12), 192),
        (Rotation(20, 20), 60),
        (Rotation(320, 40, padded_width=320), 300),
        (Rotation(140 * 16, 140), 140 * 16),
        (Rotation(12 * 2048, 12), 12 * 2048),
    ],
    ids=str,
)
@sixteen_bits
def test_rotations_match_those_of_brevitas(spec, columns, dtype):
    x = torch.randn(3, columns).to(dtype)
    stored, order = get_hadK(spec.size)
    assert order == spec.order
    matrix = x.new_ones(1, 1) if stored is None else stored.to(x)
    assert TritonHadamard.supports(spec, matrix)
    padded = pad(x, (0, (spec.padded_width or columns) - columns))
    expected = matmul_hadU(padded.view(-1, spec.size)).view_as(padded)
    actual = TritonHadamard(spec, matrix)(x)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    assert compare_relative(actual, expected, transform_bound(spec, dtype)).ok
