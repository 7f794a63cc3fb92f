"""The CPU kernels against the float layer."""

import copy
import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor

from brevitas_vllm.kernels.choice import choose_kernel
from brevitas_vllm.kernels.cpu.matmul import CpuDecode, CpuW8A8
from brevitas_vllm.kernels.cpu.quantizer import CpuQuantizer
from brevitas_vllm.kernels.cpu.threads import _PARALLEL_PRODUCTS
from brevitas_vllm.kernels.portable import Portable
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import WeightSpec
from brevitas_vllm.numerics.tensors import PackedWeight, Quantized
from tests.support import ROOT
from tests.support.kernels import layers as kernel_layers
from tests.support.kernels.fused_quantizers import QUANTIZER_CASES, check_quantizer
from tests.support.kernels.layers import A8, CASES, INT8, UINT8, Case

KERNELS = CpuW8A8, CpuDecode, Portable
Layer = partial(kernel_layers.Layer, KERNELS)
TUNED = ["w8a8", "w8a8-zero-points", "w4a16-ragged", "w4a16-signed", "w8a16", "int3", "mxfp4"]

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


def given_codes(codes: Tensor, scale: float, zero_point: float | None) -> Quantized:
    offset = None if zero_point is None else codes.new_full((1, 1), zero_point)
    return Quantized(codes, codes.new_full((1, 1), scale), offset, None, Shard(codes.shape[1]))


def python(script: str, **environment: str) -> str:
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | environment,
        cwd=ROOT,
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
    for tokens in (0, 1, 2, 3, 15, 16, 17, 33, 67):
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


@pytest.mark.parametrize("columns", [64, 14336, 1 << 16])
@pytest.mark.parametrize("code", [-128, 127, 255])
def test_integer_sums_neither_saturate_nor_overflow(columns, code):
    weight = WeightSpec(UINT8 if code == 255 else INT8, "channel")
    for spec, extremes in ((A8, [-128.0, 127.0]), (replace(A8, element=UINT8), [255.0, 0.0])):
        case = Case("cpu_w8a8", weight, spec, Shard(columns))
        kernel = Layer(case, torch.float32, 3, code=code, scale=1.0).kernels[0]
        codes = torch.tensor(extremes * 4)[:7, None].expand(-1, columns)
        exact = (codes[:, :3].double() * code * columns).float()
        assert torch.equal(kernel(given_codes(codes, 1.0, None), None), exact)


def test_a_row_that_could_overflow_is_summed_in_floats():
    layer = Layer(replace(CASES["w8a8"], shard=Shard((1 << 16) + 8)), torch.float32, 3)
    assert layer.kernels[0].name == "cpu_decode"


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


@pytest.mark.parametrize("name", ["w8a8", "w8a8-zero-points", "w4a16-fractional", "e4m3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_many_tokens_go_through_several_tiles(name, dtype):
    layer = Layer(replace(CASES[name], shard=Shard(8192)), dtype, 530)
    layer.check(layer.random_input(271), torch.randn(530).to(dtype))


@tuned_cases
def test_an_input_of_the_wrong_width_is_refused(name):
    layer = Layer(CASES[name], torch.float32)
    with pytest.raises(ValueError, match=r"takes \[tokens, \d+\].* not \[2, 16\]"):
        layer.kernels[0](layer.input(torch.randn(2, 16)), None)


@every_case
@pytest.mark.parametrize("rows", [64, 333])
def test_weights_are_kept_packed_and_once(name, rows):
    layer = Layer(CASES[name], torch.bfloat16, rows)
    stored = layer.packed.packed, layer.packed.scale, layer.packed.zero_point
    packed_bytes = sum(tensor.nbytes for tensor in stored if tensor is not None)
    for kernel in layer.kernels:
        kernel(layer.random_input(3), None)
        held = sum(buffer.untyped_storage().nbytes() for buffer in kernel.buffers())
        # Each tensor may be followed by one vector of padding.
        assert packed_bytes <= held <= packed_bytes + 128 * len(list(kernel.buffers()))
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
@pytest.mark.parametrize(("threads", "dtype"), [(2, torch.bfloat16), (3, torch.float32)])
def test_threads_do_not_change_the_result(name, threads, dtype):
    # Small products stay on one thread, and would only be compared with themselves.
    out_features = _PARALLEL_PRODUCTS // CASES[name].shard.size + 1001
    layer = Layer(CASES[name], dtype, out_features)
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
        import brevitas_vllm.kernels.choice
        assert "numba" not in sys.modules

        from tests.kernels.test_kernels import CASES, Layer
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
        from tests.kernels.test_kernels import CASES, Layer
        layer = Layer(CASES["w8a8"], torch.float32)
        assert [kernel.name for kernel in layer.kernels] == ["portable"]
        layer.check(layer.random_input(2))
    """)


@pytest.mark.full
def test_a_second_process_compiles_nothing(tmp_path):
    script = """
        import torch
        from tests.kernels.test_kernels import CASES, Layer
        layers = [Layer(CASES[name], torch.float16) for name in ("w8a8", "w4a16-ragged")]
        print("built")
        for layer in layers:
            layer.check(layer.random_input(15))
    """
    # The plainest target, which also shows that no instruction beyond the baseline is assumed.
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_DEBUG_CACHE": "1"}
    cold, warm = (python(script, NUMBA_CACHE_DIR=str(tmp_path), **environment) for _ in range(2))
    assert cold.endswith("built\n")
    assert cold.count("data saved") == warm.count("data loaded") == 5
    assert "saved" not in warm


@pytest.mark.full(but=["+avx2,+fma,+f16c-16"])
@pytest.mark.parametrize(
    ("features", "lanes"), [("+avx2,+fma,+f16c", 16), ("+avx512f,+avx512bw,+f16c", 32)]
)
def test_processors_with_fewer_instructions(features, lanes):
    own = Path("/proc/cpuinfo").read_text().split()
    if not all(feature[1:] in own for feature in features.split(",")):
        pytest.skip(f"this processor cannot run {features}")
    script = f"""
        import torch
        from brevitas_vllm.kernels.cpu import loops
        from tests.kernels.test_kernels import CASES, Layer
        assert (loops.LANES, loops.INTEGER_DOT, loops.HAS_BFLOAT16_DOT) == ({lanes}, "int16", False)
        for name in "w8a8-zero-points", "w4a16-ragged", "mxfp4":
            layer = Layer(CASES[name], torch.bfloat16)
            for tokens in 1, 2, 15, 67:
                layer.check(layer.random_input(tokens), torch.randn(37).bfloat16())
    """
    python(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features)


def check_simulated_loops(has_amx):
    # This imports numba, and another test imports this file without it.
    from tests.support.simulated import cpu as simulated_cpu

    simulated_cpu.simulate(simulated_cpu.FEATURES + simulated_cpu.AMX * has_amx)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    # The widths end in a whole span, in part of one, and in words that AMX must leave to vectors.
    for name, columns in (
        ("w8a8-zero-points", 576),
        ("w8a8", 520),
        ("w4a16-ragged", 264),
        ("e4m3", 256),
    ):
        layer = Layer(replace(CASES[name], shard=Shard(columns)), torch.bfloat16)
        for tokens in 1, 2, 3, 16, 17, 33:
            layer.check(layer.random_input(tokens), torch.randn(37).bfloat16())
    if has_amx:
        # These have several tiles each way, whose last ones are ragged.
        for name, threads in ("w8a8-zero-points", 1), ("mxfp4", 2):
            torch.set_num_threads(threads)
            layer = Layer(replace(CASES[name], shard=Shard(576)), torch.bfloat16, 300)
            layer.check(layer.random_input(271), torch.randn(300).bfloat16())
    assert simulated_cpu.ran == {name for name in simulated_cpu.MODELS if has_amx or "avx" in name}
    assert not simulated_cpu.registers, "a thread did not release its AMX registers"


@pytest.mark.full
@pytest.mark.parametrize("has_amx", [True, False])
def test_a_simulated_processor_with_more_instructions(has_amx, tmp_path):
    script = f"import tests.kernels.test_kernels as t; t.check_simulated_loops({has_amx})"
    python(script, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("name", QUANTIZER_CASES)
@pytest.mark.parametrize("threads", [1, 2])
def test_the_fused_quantizer_gives_the_codes_of_brevitas(name, threads):
    torch.set_num_threads(threads)
    check_quantizer(CpuQuantizer, name, torch.bfloat16)
