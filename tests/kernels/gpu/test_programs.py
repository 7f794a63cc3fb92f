import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from brevitas.graph.hadamard import get_hadK, matmul_hadU
from torch.nn.functional import pad
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from brevitas_vllm.kernels import probe
from brevitas_vllm.kernels.base import Grouping, values_of
from brevitas_vllm.kernels.experts import TRITON_STEPS
from brevitas_vllm.kernels.gpu import tiles
from brevitas_vllm.kernels.gpu.decode import TritonDecode
from brevitas_vllm.kernels.gpu.experts import expert_map, route
from brevitas_vllm.kernels.gpu.hadamard import TritonHadamard
from brevitas_vllm.kernels.gpu.programs.fields import pair_ptx
from brevitas_vllm.kernels.gpu.quantizer import TritonQuantizer
from brevitas_vllm.kernels.gpu.scaled import TritonScaled
from brevitas_vllm.kernels.probe import experts_fault, matmul_fault
from brevitas_vllm.numerics.bounds import compare_relative, output_bound, transform_bound
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import Rotation, Scheme
from tests.kernels.gpu.conftest import DEVICE
from tests.support.kernels import layers as kernel_layers
from tests.support.kernels.fused_quantizers import QUANTIZER_CASES, check_quantizer
from tests.support.kernels.layers import CASES, UA8
from tests.support.kernels.targets import FORMATS, GPUS

Layer = partial(kernel_layers.Layer, (TritonScaled, TritonDecode))
# The interpreter computes with NumPy, which warns of every overflow that a test asks for.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.full] * ("scales" in x)) for x in QUANTIZER_CASES]
)
@sixteen_bits
def test_the_fused_quantizer_gives_the_codes_of_brevitas(name, dtype):
    check_quantizer(TritonQuantizer, name, dtype)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.full(but=["torch.bfloat16-*", "*-w4a16-ragged", "*-w8a8-zero-points", "*-e4m3"])
def test_outputs_are_within_the_bound(name, dtype):
    layer = Layer(CASES[name], dtype)
    for tokens in (0, 1, 17, 67):
        layer.check(layer.random_input(tokens), torch.randn(37).to(dtype) if tokens > 1 else None)


@pytest.fixture(params=["sm_90", "gfx942"] if DEVICE.type == "cpu" else ["this GPU"])
def each_decoder(request, monkeypatch):
    """NVIDIA's GPUs decode in 16 bits, and AMD's in 32. Here they have two SMs, and OCP's FP8."""
    if request.param in GPUS:
        gpu = replace(GPUS[request.param], sm_count=2, fp8=torch.float8_e4m3fn)
        monkeypatch.setattr(tiles, "gpu_of", lambda _: gpu)


@pytest.mark.parametrize("name", [name for name in FORMATS if not re.search("exp|inputs", name)])
@sixteen_bits
@pytest.mark.full(but=["*-w4a16", "*-mxfp4", "*.bfloat16-int3", "*.bfloat16-w8a8*"])
def test_each_part_of_a_long_row(each_decoder, name, dtype):
    """These rows have whole trips that are split, then single periods, and then a tail."""
    case = replace(FORMATS[name], shard=Shard(2 * 928, 1, 2) if "32" in name else Shard(936))
    layer = Layer(case, dtype, scale={"mx": 2.0**-6, "nv": 15 * 2.0**-10}.get(name[:2]))
    layer.check(layer.random_input(3), torch.randn(37).to(dtype))
    if dtype == torch.bfloat16:
        assert matmul_fault(TritonDecode, layer.packed, case.input, counts=[16]) is None


@pytest.fixture
def sums_in_a_gpus_order(monkeypatch):
    """The interpreter's own order of summation follows the tile's shape, and a GPU's does not."""
    whole_dot = InterpreterBuilder.create_dot

    def dot(builder, a, b, total, precision, max_num_imprecise_acc):
        # Hopper adds FP8 products to the total in runs of this length, whatever the tile's width.
        step = max_num_imprecise_acc or len(b.data)
        for at in range(0, len(b.data), step):
            left = TensorHandle(a.data[:, at : at + step], a.dtype)
            right = TensorHandle(b.data[at : at + step], b.dtype)
            total = whole_dot(builder, left, right, total, precision, max_num_imprecise_acc)
        return total

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    # On some CPUs, BLAS chooses its order by the operands' shapes.
    monkeypatch.setattr(
        np, "matmul", lambda a, b, dtype: (a[..., None].astype(dtype) * b).cumsum(-2, dtype)[:, -1]
    )


@pytest.mark.parametrize("name", ["w4a16", "w8a8, zero-points", "fp8", "mxfp4", "w8a16", "int3"])
@pytest.mark.parametrize("grouping", [None, Grouping(4, 2)], ids=["layer", "experts"])
@pytest.mark.full(but=["layer-w4a16"])
def test_batch_invariance(name, grouping, monkeypatch, sums_in_a_gpus_order):
    """In the interpreter, a small layer shows only that splits and FP8 runs keep one order."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    rows, columns = (4096, 4096) if DEVICE.type == "cuda" else (64, 4096)
    layer = Layer(
        replace(FORMATS[name], shard=Shard(columns)),
        torch.float16 if name == "w4a16" else torch.bfloat16,
        rows,
    )
    assert matmul_fault(type(layer.kernels[0]), layer.packed, layer.case.input, grouping) is None


@pytest.mark.parametrize("right", [-15, -3, 0, 1, 12])
def test_the_inline_ptx_moves_the_field_of_each_half(right):
    """The interpreter cannot run PTX, so this evaluates the two instructions by their manual."""
    mask = (0xFFFF >> right if right >= 0 else 0xFFFF << -right) & 0x8F0F
    pattern = r"(sh[lr])\.b32 t, \$1, (\d+); lop3\.b32 \$0, t, (\w+), \$2, (\w+);"
    shift, by, constant, table = re.search(pattern, str(pair_ptx(right, mask))).groups()
    word, other = torch.randint(1 << 32, (2, 100, 1))
    at = torch.arange(32)
    shifted = word >> int(by) if shift == "shr" else word << int(by)
    a, b, c = (value >> at & 1 for value in (shifted, int(constant, 16), other))
    result = ((int(table, 16) >> (4 * a + 2 * b + c) & 1) << at).sum(1, keepdim=True)
    for half in 0, 16:
        own = word >> half & 0xFFFF
        expected = (own >> right if right >= 0 else own << -right) & mask ^ other >> half & 0xFFFF
        assert torch.equal(result >> half & 0xFFFF, expected)


def test_fp8_codes_keep_their_values_as_fnuz(monkeypatch):
    """The interpreter cannot multiply gfx942's FP8, so torch decodes what the kernel holds."""
    monkeypatch.setattr(tiles, "gpu_of", lambda _: GPUS["gfx942"])
    layer = Layer(CASES["e4m3"], torch.bfloat16)
    assert (layer.packed.packed == 0x80).any(), "the weight must have a negative zero"
    kernel = TritonScaled(layer.packed, layer.case.input)
    # The other factor of two is for the input's codes.
    assert torch.equal((kernel.codes.float() * kernel.scale / 2).bfloat16(), layer.weight)


@pytest.mark.parametrize("name", ["w8a8", "e4m3", "mxfp4"])
def test_many_tiles_and_the_probe(name):
    layer = Layer(replace(CASES[name], shard=Shard(288)), torch.bfloat16, 270)
    del layer.kernels[1:]
    layer.check(layer.random_input(1200))
    assert matmul_fault(type(layer.kernels[0]), layer.packed, layer.case.input) is None


@pytest.mark.parametrize("name", ["w8a8", "e4m3", "mxfp4"])
@pytest.mark.parametrize("end", ["min_value", "max_value"])
def test_extreme_codes(name, end):
    case = replace(CASES[name], shard=Shard(288))
    layer = Layer(case, torch.bfloat16, code=getattr(case.weight.element, end))
    layer.check(layer.input(torch.tensor([[4.0], [-4.0]]).expand(-1, 288)))


def test_one_byte_codes_go_to_the_matrix_units():
    served = [n for n in CASES if len(Layer(CASES[n], torch.bfloat16).kernels) == 2]
    assert {"w8a8", "w8a8-static", "w8a8-shard", "w8a8-zero-points"} <= set(served)
    assert not {"w8a8-groups", "w8a16"} & set(served)


@pytest.mark.parametrize("name", CASES)
def test_weights_are_kept_packed_and_once(name):
    layer = Layer(replace(CASES[name], shard=Shard(768)), torch.bfloat16)
    packed, scale = layer.packed.packed, layer.packed.scale
    assert layer.kernels
    for kernel in layer.kernels:
        held = sum(buffer.untyped_storage().nbytes() for buffer in kernel.buffers())
        # A group's numbers fill a word, and `triton_scaled` has up to three more for each row.
        assert packed.nbytes < held <= packed.nbytes + 4 * scale.numel() + 12 * len(packed)


@pytest.mark.parametrize("counts", [(1, 0, 0, 0, 1), (0, 40, 3, 0, 17), (70, 80, 90, 100, 6)])
@pytest.mark.parametrize("name", ["w4a16-ragged", "w8a8-zero-points", "e4m3"])
@pytest.mark.parametrize("top_k", [1, 2])
def test_each_expert_takes_its_own_pairs(name, counts, top_k):
    """The sixth expert is on another rank, and -1 marks padding."""
    layer = Layer(CASES[name], torch.bfloat16, 5 * 37)
    ids = torch.arange(-1, 6).repeat_interleave(torch.tensor([1, *counts, 3]))
    ids = ids[torch.randperm(len(ids))]
    routing, _ = route(ids, expert_map(range(5), 6, ids.device), 5)
    x = layer.random_input(len(ids) // top_k)
    output, values = layer.kernels[0](x, None, routing), values_of(x).repeat_interleave(top_k, 0)
    for expert, weight in enumerate(layer.weight.chunk(5)):
        if len(own := values[ids == expert]):
            bound = output_bound(own, weight, None, Scheme(layer.case.weight, layer.case.input))
            distances = bound.compare(output[ids == expert], own @ weight.T)
            assert all(distance.ok for distance in distances.values())


@pytest.mark.parametrize(("own", "experts"), [(range(4), 4), (range(112, 128), 128)])
def test_the_probe_of_experts_reaches_those_of_any_rank(own, experts):
    steps = replace(TRITON_STEPS, combine=lambda x, *_: 0 * x[::2])
    local_ids = expert_map(own, experts, DEVICE)
    fault = experts_fault(steps, local_ids, len(own), None, (8, 8), torch.bfloat16)
    assert "weighted sum" in fault


@pytest.mark.parametrize("field", [None, "token_scale", "nearest", "rest"])
@sixteen_bits
def test_the_probe_of_a_quantizer_reads_what_a_matmul_does(field, dtype):
    class Wrong(TritonQuantizer):
        def __call__(self, *arguments):
            x = super().__call__(*arguments)
            return replace(x, **{field: getattr(x, field) + 1}) if hasattr(x, field or "") else x

    assert (probe.quantizer_fault(Wrong, UA8, Shard(64), dtype, DEVICE) is None) == (field is None)


@sixteen_bits
def test_the_programs_around_the_experts_pass_their_probe(dtype):
    local_ids, table = expert_map([1, 2, 5], 8, DEVICE), torch.rand(2, 4).to(dtype)
    assert experts_fault(TRITON_STEPS, local_ids, 3, table, (1100, 40), dtype) is None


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
