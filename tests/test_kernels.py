"""Every kernel against the float layer, on operands that are worked out here from raw codes."""

import copy
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn.functional import linear

from brevitas_vllm.kernels import KERNELS, choose_kernel
from brevitas_vllm.kernels.portable import Portable
from brevitas_vllm.numerics.activations import quantize
from brevitas_vllm.numerics.bounds import output_bound
from brevitas_vllm.numerics.specs import (
    ActivationSpec,
    FloatFormat,
    IntFormat,
    ScaleRule,
    Scheme,
    WeightSpec,
)
from brevitas_vllm.numerics.tensors import PackedWeight, Quantized
from brevitas_vllm.sharding import Shard

INT8, UINT8, INT4, UINT4 = (IntFormat(bits, signed) for bits in (8, 4) for signed in (True, False))
E2M1, E4M3 = FloatFormat(2, 1, 1, 6.0), FloatFormat(4, 3, 7, 448.0)
W8, U8 = WeightSpec(INT8, "channel"), WeightSpec(UINT8, "channel", zero_point=True)
U4 = WeightSpec(UINT4, "group", 128, zero_point=True)
U4_32 = replace(U4, group_size=32)
A8 = ActivationSpec(INT8, "token", dynamic=ScaleRule("absmax", 128.0, 1e-4))
UA8 = ActivationSpec(
    UINT8, "token", dynamic=ScaleRule("range", 255.0, 1e-4), zero_point="fractional"
)
STATIC = ActivationSpec(INT8, "tensor")


@dataclass(frozen=True)
class Case:
    chosen: str
    weight: WeightSpec
    input: ActivationSpec | None
    shard: Shard
    fractional: bool = True


CASES = {
    "w8a8": Case("cpu_w8a8", W8, A8, Shard(576)),
    "w8a8-static": Case("cpu_w8a8", WeightSpec(INT8, "tensor"), STATIC, Shard(64)),
    "w8a8-per-tensor": Case("cpu_w8a8", W8, replace(A8, granularity="tensor"), Shard(72)),
    "w8a8-shard": Case("cpu_w8a8", W8, A8, Shard(384, 1, 2)),
    "w8a8-zero-points": Case("cpu_w8a8", U8, UA8, Shard(192)),
    "w8a8-whole-zero-points": Case(
        "cpu_w8a8", U8, replace(UA8, zero_point="integer"), Shard(192), fractional=False
    ),
    "w8a8-static-zero-point": Case(
        "cpu_w8a8", W8, ActivationSpec(UINT8, "tensor", zero_point="fractional"), Shard(64)
    ),
    "w4a16-ragged": Case("cpu_w4a16", U4, None, Shard(576), fractional=False),
    "w4a16-fractional": Case("cpu_w4a16", U4, None, Shard(1536)),
    "w4a16-small-groups": Case("cpu_w4a16", U4_32, None, Shard(64)),
    "w4a16-cut-group": Case("cpu_w4a16", U4, None, Shard(576, 1, 2)),
    "w4a16-inside-a-group": Case("cpu_w4a16", U4, None, Shard(128, 2, 4)),
    "w4a16-signed": Case("cpu_w4a16", WeightSpec(INT4, "channel"), None, Shard(200)),
    "w4a16-signed-zero-point": Case("cpu_w4a16", replace(U4_32, element=INT4), None, Shard(192)),
    "w4a16-per-tensor": Case("cpu_w4a16", WeightSpec(UINT4, "tensor"), None, Shard(8)),
    "w8a16": Case("cpu_w8a16", W8, None, Shard(576)),
    "w8a16-groups": Case("cpu_w8a16", replace(U4_32, element=UINT8), None, Shard(384, 3, 4)),
    "odd-columns": Case("portable", W8, A8, Shard(67)),
    "odd-groups": Case("portable", replace(U4, group_size=12), None, Shard(64, 1, 2)),
    "w8a8-groups": Case("portable", WeightSpec(INT8, "group", 32), A8, Shard(64)),
    "w8a8-input-groups": Case(
        "portable", W8, replace(A8, granularity="group", group_size=32), Shard(64)
    ),
    "w4a8": Case("portable", U4_32, A8, Shard(64)),
    "int3-cut-byte": Case("portable", WeightSpec(IntFormat(3), "group", 8), None, Shard(66, 1, 2)),
    "uint5": Case("portable", replace(U8, element=IntFormat(5, False)), None, Shard(64)),
    "e2m1": Case("portable", WeightSpec(E2M1, "group", 32), None, Shard(96, 1, 2)),
    "e4m3": Case(
        "portable", WeightSpec(E4M3, "channel"), ActivationSpec(E4M3, "tensor"), Shard(64)
    ),
}
TUNED = ["w8a8", "w8a8-zero-points", "w4a16-ragged", "w4a16-signed", "w8a16"]

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"]
)
every_case = pytest.mark.parametrize("name", CASES)
tuned_cases = pytest.mark.parametrize("name", TUNED)


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def codes_of(patterns: Tensor, element) -> Tensor:
    if element == E4M3:
        return patterns.byte().view(torch.float8_e4m3fn).float()
    if element == E2M1:
        return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[patterns % 8] * (1 - patterns // 8 * 2)
    return patterns - element.signed * (patterns >> element.bits - 1 << element.bits)


def values(codes, scale, zero_point, group_size, shard) -> Tensor:
    size = group_size or shard.width
    group = torch.arange(shard.start, shard.stop) // size - shard.start // size
    return (codes if zero_point is None else codes - zero_point[:, group]) * scale[:, group]


class Layer:
    def __init__(self, case, dtype, rows=37, *, code=None, scale=None, zero_point=None):
        spec, shard, element = case.weight, case.shard, case.weight.element
        self.case, self.dtype = case, dtype
        patterns = torch.randint(1 << element.bits, (rows, shard.size))
        if code is not None:
            patterns[:] = code % (1 << element.bits)
        if element == E4M3:
            patterns[patterns % 128 == 127] = 0  # NaN
        bits = (patterns[..., None] >> torch.arange(element.bits) & 1).flatten(1)
        packed = torch.from_numpy(np.packbits(bits.numpy(), axis=1, bitorder="little"))

        shape = (1 if spec.granularity == "tensor" else rows, shard.group_count(spec.group_size))
        if scale is None:
            scale = torch.randn(shape) / element.max_value / 8
        if zero_point is None:
            zero_point = torch.empty(shape).uniform_(element.min_value, element.max_value)
            zero_point = zero_point if case.fractional else zero_point.round()
        scale, zero_point = (
            torch.as_tensor(part).to(dtype).expand(rows, shape[1]).contiguous()
            for part in (scale, zero_point)
        )
        zero_point = zero_point if spec.zero_point else None
        self.packed = PackedWeight(spec, packed, scale, zero_point, shard)
        codes = codes_of(patterns, element).to(dtype)
        self.weight = values(codes, scale, zero_point, spec.group_size, shard)
        self.kernels = [
            kernel(self.packed, case.input)
            for kernel in KERNELS
            if kernel.supports(self.packed, case.input)
        ]

    def input(self, x: Tensor) -> Tensor | Quantized:
        x, spec = x.to(self.dtype), self.case.input
        if spec is None:
            return x
        zero_point = x.new_tensor(100.5) if spec.zero_point else None
        return quantize(x, spec, x.new_tensor(3 / spec.element.max_value), zero_point)

    def random_input(self, tokens: int) -> Tensor | Quantized:
        return self.input(torch.randn(tokens, self.case.shard.size))

    def check(self, x: Tensor | Quantized, bias: Tensor | None = None) -> None:
        floats = x
        if isinstance(x, Quantized):
            floats = values(x.codes, x.scale, x.zero_point, x.group_size, x.shard)
        expected = linear(floats, self.weight, bias)
        finite = floats.isfinite().all(1)
        scheme = Scheme(self.case.weight, self.case.input)
        for kernel in self.kernels:
            actual = kernel(x, bias)
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), kernel.name
            assert torch.equal(actual.isfinite(), expected.isfinite()), kernel.name
            if finite.any():
                bound = output_bound(floats[finite], self.weight, bias, scheme)
                distances = bound.judge(actual[finite], expected[finite])
                assert all(d.ok for d in distances.values()), (kernel.name, distances)


def given_codes(codes: Tensor, scale: float, zero_point: float | None) -> Quantized:
    offset = None if zero_point is None else codes.new_full((1, 1), zero_point)
    return Quantized(codes, codes.new_full((1, 1), scale), offset, None, Shard(codes.shape[1]))


def python(script: str, **environment: str) -> str:
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | environment,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_cases_reach_every_kernel():
    assert {case.chosen for case in CASES.values()} == {kernel.name for kernel in KERNELS}


@every_case
@every_dtype
def test_choice(name, dtype):
    case = CASES[name]
    assert choose_kernel(Layer(case, dtype).packed, case.input).name == case.chosen


@tuned_cases
def test_other_dtypes_and_devices_go_to_the_portable_kernel(name):
    case = CASES[name]
    weight = Layer(case, torch.float32).packed
    for other in (
        replace(weight, scale=weight.scale.double()),
        replace(weight, packed=weight.packed.to("meta")),
    ):
        assert [kernel for kernel in KERNELS if kernel.supports(other, case.input)] == [Portable]


@every_case
@every_dtype
def test_outputs_are_within_the_bound(name, dtype):
    layer = Layer(CASES[name], dtype)
    for tokens in (0, 1, 2, 15, 67):
        layer.check(layer.random_input(tokens))
        layer.check(layer.random_input(tokens), torch.randn(37).to(dtype))


@tuned_cases
@pytest.mark.parametrize("rows", [1, 15, 16, 17, 64, 1001])
def test_any_number_of_rows(name, rows):
    layer = Layer(CASES[name], torch.bfloat16, rows)
    layer.check(layer.random_input(5), torch.randn(rows).bfloat16())


@tuned_cases
@every_dtype
def test_tensors_need_not_be_contiguous(name, dtype):
    layer = Layer(CASES[name], dtype)
    columns, weight = layer.case.shard.size, layer.packed
    sliced = torch.cat([weight.packed[:, :1], weight.packed], dim=1)[:, 1:]
    layer.kernels = [choose_kernel(replace(weight, packed=sliced), layer.case.input)]
    bias = torch.randn(37, 2).to(dtype)[:, 0]
    layer.check(layer.input(torch.randn(columns, 5).to(dtype).T), bias)
    layer.check(layer.input(torch.randn(5, 2 * columns).to(dtype)[:, 1::2]), bias)


@pytest.mark.parametrize("columns", [64, 14336, 1 << 18])
@pytest.mark.parametrize("code", [-128, 127, 255])
def test_integer_sums_neither_saturate_nor_overflow(columns, code):
    weight = WeightSpec(UINT8 if code == 255 else INT8, "channel")
    for spec, extremes in ((A8, [-128.0, 127.0]), (replace(A8, element=UINT8), [255.0, 0.0])):
        case = Case("cpu_w8a8", weight, spec, Shard(columns))
        kernel = Layer(case, torch.float32, 3, code=code, scale=1.0).kernels[0]
        codes = torch.tensor(extremes * 4)[:7, None].expand(-1, columns)
        exact = (codes[:, :3].double() * code * columns).float()
        assert torch.equal(kernel(given_codes(codes, 1.0, None), None), exact)


@tuned_cases
@every_dtype
@pytest.mark.parametrize("end", ["min_value", "max_value"])
def test_extreme_codes_in_long_rows(name, dtype, end):
    case = replace(CASES[name], shard=Shard(4096))
    layer = Layer(case, dtype, code=getattr(case.weight.element, end))
    layer.check(layer.input(torch.randn(7, 1).expand(-1, 4096)))


@every_dtype
@pytest.mark.parametrize("offset", [0.0, 2.0**-20, 2.0**-5])
@pytest.mark.parametrize("name", ["w8a8-zero-points", "w4a16-fractional"])
def test_weights_next_to_the_zero_point_lose_no_digits(name, offset, dtype):
    layer = Layer(CASES[name], dtype, code=7, zero_point=7 + offset)
    layer.check(layer.random_input(7))


@every_dtype
@pytest.mark.parametrize("zero_point", [200.0, 200 + 2.0**-16, -3.5, 40000.0])
def test_any_input_zero_point(zero_point, dtype):
    layer = Layer(CASES["w8a8-zero-points"], dtype, zero_point=torch.rand(37, 1) ** 8)
    codes = torch.randint(256, (3, 192)).to(dtype)
    codes[0] = 200
    layer.check(given_codes(codes, 2.0**-8, zero_point))


def test_every_float16_scale_is_read_exactly():
    scale = torch.arange(1 << 16).short().view(torch.float16)[:, None]
    layer = Layer(CASES["w4a16-per-tensor"], torch.float16, len(scale), code=1, scale=scale)
    actual = layer.kernels[0](torch.eye(1, 8).half(), None).T
    assert torch.equal(actual.isnan(), scale.isnan())
    assert torch.equal(actual[~scale.isnan()], scale[~scale.isnan()])


@every_case
@every_dtype
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_inputs_that_are_not_finite_spoil_the_same_outputs(name, dtype, poison):
    layer = Layer(CASES[name], dtype)
    x = torch.randn(7, layer.case.shard.size)
    x[1, 0] = x[6, -1] = poison
    layer.check(layer.input(x))


@tuned_cases
def test_an_input_of_the_wrong_width_is_refused(name):
    layer = Layer(CASES[name], torch.float32)
    with pytest.raises(ValueError, match=r"takes \[tokens, \d+\].* not \[2, 16\]"):
        layer.kernels[0](layer.input(torch.randn(2, 16)), None)


@every_case
@pytest.mark.parametrize("rows", [64, 333])
def test_weights_are_kept_packed_and_once(name, rows):
    layer = Layer(CASES[name], torch.bfloat16, rows)
    given = (layer.packed.packed, layer.packed.scale, layer.packed.zero_point)
    for kernel in layer.kernels:
        kernel(layer.random_input(3), None)
        held = sum(buffer.untyped_storage().nbytes() for buffer in kernel.buffers())
        assert held <= 1.05 * sum(tensor.nbytes for tensor in given if tensor is not None)
        assert not kernel.state_dict()
        assert not [v for v in vars(kernel).values() if isinstance(v, Tensor | PackedWeight)]


@tuned_cases
def test_a_copy_uses_its_own_buffers(name):
    layer = Layer(CASES[name], torch.float32)
    original = layer.kernels[0]
    layer.kernels = [copy.deepcopy(original)]
    original.packed.zero_()
    layer.check(layer.random_input(3))


@tuned_cases
@pytest.mark.parametrize("threads", [2, 3])
def test_threads_do_not_change_the_result(name, threads):
    layer = Layer(CASES[name], torch.float32, 1001)
    for x in (layer.random_input(1), layer.random_input(131)):
        torch.set_num_threads(1)
        alone = layer.kernels[0](x, None)
        torch.set_num_threads(threads)
        assert torch.equal(layer.kernels[0](x, None), alone)
        assert torch.get_num_threads() == threads


def test_it_runs_on_the_threads_of_torch_and_survives_a_fork():
    python("""
        import os, signal, sys
        import torch
        def threads():
            return len(os.listdir("/proc/self/task"))
        torch.set_num_threads(1)
        before = threads()
        import brevitas_vllm.kernels
        assert "numba" not in sys.modules

        from tests.test_kernels import CASES, Layer
        layer = Layer(CASES["w4a16-ragged"], torch.float32, 1001)
        kernel, x = layer.kernels[0], layer.random_input(2)
        expected = kernel(x, None)
        assert threads() == before

        torch.set_num_threads(3)
        before = threads()
        kernel(x, None)
        assert threads() == before + 2
        torch.ones(1 << 20).exp()
        assert threads() == before + 2

        if os.fork() == 0:
            signal.alarm(30)
            os._exit(not torch.equal(kernel(x, None), expected))
        assert os.wait()[1] == 0
    """)


def test_without_numba_the_portable_kernel_serves():
    python("""
        import sys
        sys.modules["numba"] = sys.modules["llvmlite"] = None
        import torch
        from tests.test_kernels import CASES, Layer
        layer = Layer(CASES["w8a8"], torch.float32)
        assert [kernel.name for kernel in layer.kernels] == ["portable"]
        layer.check(layer.random_input(2))
    """)


def test_a_second_process_compiles_nothing(tmp_path):
    script = """
        import torch
        from tests.test_kernels import CASES, Layer
        layers = [Layer(CASES[name], torch.float16) for name in ("w8a8", "w4a16-ragged")]
        print("built")
        for layer in layers:
            layer.check(layer.random_input(15))
    """
    # The plainest target, which also shows that no instruction beyond the baseline is assumed.
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_DEBUG_CACHE": "1"}
    cold, warm = (python(script, NUMBA_CACHE_DIR=str(tmp_path), **environment) for _ in range(2))
    assert cold.endswith("built\n")
    assert cold.count("data saved") == warm.count("data loaded") == 3
    assert "saved" not in warm
