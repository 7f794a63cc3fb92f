"""A kernel serves only once it has been seen to be right, and the user has the last word."""

import re
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear

from brevitas_vllm import Kernel, RefusedError, export
from brevitas_vllm.kernels import budget, choice, timing
from brevitas_vllm.kernels.base import Grouping, KernelFamily, values_of
from brevitas_vllm.kernels.cpu.quantizer import CpuQuantizer
from brevitas_vllm.kernels.portable import PortableRotation
from brevitas_vllm.kernels.probe import (
    TOKENS,
    TOKENS_FOR_VLLM,
    batch_dependence,
    matmul_fault,
    quantizer_fault,
    rotation_fault,
)
from brevitas_vllm.kernels.quantizers import PortableQuantizer
from brevitas_vllm.numerics.bounds import output_bound
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import Rotation, Scheme
from brevitas_vllm.quantization.presets import PRESETS
from brevitas_vllm_fixtures.building import LayerQuantization, quantized_model
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.comparing import failures
from tests.support.kernels.imitations import fast_accumulation, machete_weights, stream_k
from tests.support.kernels.layers import A8, CASES, INT4, Layer


class Sound(Kernel):
    name = "sound"

    def __init__(self, weight, input_spec):
        super().__init__(weight, input_spec)
        self.weight = weight.unpack()

    @staticmethod
    def supports(weight, input_spec):
        return True

    def forward(self, x, bias):
        return linear(values_of(x), self.weight.dequantize(), bias)


class OptIn(Sound):
    name, opt_in = "opt_in", True


class Saturating(Sound):
    """Adds pairs of products in 16 bits, which only the extreme codes overflow."""

    name = "saturating"

    def forward(self, x, bias):
        products = x.codes.float()[:, None] * self.weight.codes.float()
        sums = products.unflatten(2, (-1, 2)).sum(3).clamp(-32768, 32000).sum(2)
        scaled = sums * x.scale.float() * self.weight.scale.float().T
        return (scaled + bias).to(x.codes.dtype)


class WrongForManyTokens(Sound):
    name = "many"

    def forward(self, x, bias):
        return super().forward(x, bias if len(x.codes) < 64 else None)


class WrongInTheLastRow(Sound):
    name = "last"

    def forward(self, x, bias):
        return super().forward(x, bias).index_fill(1, torch.tensor([36]), 0)


class Overwriting(Sound):
    name = "overwriting"

    def __init__(self, weight, input_spec):
        super().__init__(weight, input_spec)
        weight.packed.zero_()


class Crashing(Sound):
    name = "crashing"

    def forward(self, x, bias):
        raise RuntimeError("no such instruction")


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Installs a package that registers a kernel, and names the choice for a W8A8 layer."""

    def choose(kernel, forced=""):
        (package := tmp_path / "vendor-1.dist-info").mkdir(exist_ok=True)
        (package / "METADATA").write_text("Name: vendor\nVersion: 1\n")
        entry = f"[{choice.ENTRY_POINTS}]\nown = {__name__}:{kernel.__name__}\n"
        (package / "entry_points.txt").write_text(entry)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv(choice.VARIABLE, forced)
        choice.kernels.cache_clear()
        return choice.choose_kernel(Layer((), CASES["w8a8"], torch.float32).packed, A8).name

    yield choose
    choice.kernels.cache_clear()


def test_a_registered_kernel_comes_first(choose):
    assert choose(Sound) == "sound"


def test_the_user_can_force_a_kernel(choose):
    assert choose(OptIn) == "cpu_w8a8"
    assert choose(OptIn, "opt_in") == "opt_in"
    assert choose(OptIn, "cpu_decode,opt_in") == "cpu_decode"
    assert choose(OptIn, "triton_scaled") == "cpu_w8a8"  # it cannot serve this layer
    with pytest.raises(RefusedError, match=r"names 'marlin'; the kernels are opt_in, .*portable"):
        choose(OptIn, "marlin")


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (Saturating, "with 1 tokens, its worst case error"),
        (WrongForManyTokens, "with 70 tokens"),
        (WrongInTheLastRow, "worst case error"),
        (Overwriting, "it changes `packed` of the weight"),
        (Crashing, "it raises RuntimeError: no such instruction"),
    ],
)
def test_a_wrong_kernel_is_passed_over_or_refused(choose, kernel, fault, monkeypatch):
    logged = []
    monkeypatch.setattr(choice._logger, "log", lambda _, text, *args: logged.append(text % args))
    assert choose(kernel) == "cpu_w8a8"
    (line,) = logged
    assert re.match(f"Not using the kernel {kernel.name} for weights int8 .*{fault}", line)
    with pytest.raises(RefusedError, match=f"{kernel.name} is wrong here .*{fault}"):
        choose(kernel, kernel.name)


class Machete(Sound):
    def forward(self, x, bias):
        codes, scale, zero_point = self.weight.codes, self.weight.scale, self.weight.zero_point
        offset = torch.zeros_like(scale) if zero_point is None else -scale * zero_point
        parts = (part.repeat_interleave(128, 1) for part in (scale, offset))
        return linear(x, machete_weights(codes, *parts), bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_our_imitation_of_machete_passes_the_probe_only_without_zero_points(dtype):
    case = replace(CASES["w4a16-ragged"], shard=Shard(4096))
    symmetric = replace(case, weight=replace(case.weight, element=INT4, zero_point=False))
    fault = matmul_fault(Machete, Layer((), case, dtype).packed, None)
    assert "one-hot inputs show that it changes" in fault
    assert matmul_fault(Machete, Layer((), symmetric, dtype).packed, None) is None


@pytest.mark.parametrize(("promote_every", "passes"), [(None, False), (128, True)])
def test_our_imitation_of_fast_fp8_sums_passes_the_probe_only_if_promoted(promote_every, passes):
    class Hopper(Sound):
        takes_codes = True

        def forward(self, x, bias):
            sums = fast_accumulation(x.codes, self.weight.codes, promote_every)
            scaled = sums * x.scale.float() * self.weight.scale.float().T
            return (scaled if bias is None else scaled + bias).to(x.codes.dtype)

    case = replace(CASES["e4m3"], shard=Shard(4096))
    fault = matmul_fault(Hopper, Layer((), case, torch.bfloat16).packed, case.input)
    assert (fault is None) == passes, fault


def _stream_k(slices):
    class Humming(Sound):
        def forward(self, x, bias):
            output = stream_k(values_of(x), self.weight.dequantize(), slices)
            return output if bias is None else output + bias

    return Humming


def _share_of_the_bound_with_outliers(kernel, layer):
    """As `verify` compares a layer, on inputs with one channel far above the others."""
    x = torch.randn(256, layer.weight.shape[1], generator=torch.Generator().manual_seed(0))
    x[:, 5] *= 1000
    x, scheme = x.to(layer.dtype), Scheme(layer.case.weight)
    actual, expected = kernel(layer.packed, None)(x, None), linear(x, layer.weight)
    distances = output_bound(x, layer.weight, None, scheme).compare(actual, expected)
    return max(distance.share for distance in distances.values())


@pytest.mark.parametrize("slices", [1, 2, 32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["w4a16-ragged", "w8a16"])
def test_our_imitation_of_humming_passes_the_probe_only_if_verify_would(name, dtype, slices):
    torch.manual_seed(0)
    layer, kernel = Layer((), replace(CASES[name], shard=Shard(1024)), dtype), _stream_k(slices)
    fault = matmul_fault(kernel, layer.packed, None)
    assert (fault is None) == (slices == 1), fault
    # The probe is the stricter one: a sum of two slices has just room in the bound.
    assert (_share_of_the_bound_with_outliers(kernel, layer) <= 1) == (slices <= 2)


@pytest.mark.parametrize(("name", "counts"), [("w4a8", TOKENS), ("mxfp4", TOKENS_FOR_VLLM)])
def test_sums_in_16_bits_fail_the_probe_with_quantized_inputs_too(name, counts):
    case = replace(CASES[name], shard=Shard(256), fractional=False)
    weight = Layer((), case, torch.bfloat16).packed
    assert "sums in 16 bits" in matmul_fault(_stream_k(2), weight, case.input, None, counts)


def test_vllm_s_kernels_for_experts_are_probed_on_a_stack_of_the_real_size():
    class Measured(Sound):
        def __init__(self, weight, input_spec):
            raise ValueError(f"{len(weight.packed)} rows")

    weight = Layer((), CASES["w4a16-per-tensor"], torch.bfloat16, 2 * 10240).packed
    with pytest.raises(ValueError, match="20480 rows"):
        matmul_fault(Measured, weight, None, Grouping(2, 2), TOKENS_FOR_VLLM)


class GoodForFew(Sound):
    name, keeps_layout = "few", True


class GoodForMany(Sound):
    name, keeps_layout = "many", True


class Repacked(Sound):
    name = "repacked"


class Family(KernelFamily):
    name = "family"

    @staticmethod
    def variants(weight, input_spec, grouping):
        return [Crashing, GoodForFew, GoodForMany, Repacked]


@pytest.mark.parametrize(("repacked", "chosen"), [(2, "few/few/many"), (0.9, "repacked")])
def test_kernels_that_pass_are_timed_once(monkeypatch, tmp_path, repacked, chosen):
    seconds = {"few": [1, 1, 9], "many": [5, 2, 1], "repacked": [repacked] * 3, "cpu_w8a8": [3] * 3}
    logged, case = [], CASES["w8a8"]
    monkeypatch.setattr(choice._logger, "info", lambda text, *args: logged.append(text % args))
    monkeypatch.setattr(timing, "_measure", lambda kind, *_: seconds.pop(kind.name))
    monkeypatch.setattr(choice, "kernels", lambda: (Family, *choice._BUILT_IN))
    layer = Layer((), case, torch.float32)
    # The second round is another engine's, and would find no times left to measure.
    for _ in range(2):
        monkeypatch.setattr(choice, "_fastest", {})
        layer.kernels = [choice.choose_kernel(layer.packed, case.input, tmp_path / "times")]
        assert layer.kernels[0].name == chosen
    assert "by size class: GoodForFew 1000000.0/1000000.0/9000000.0" in logged[0]
    for tokens in 1, 65:
        layer.check(layer.random_input(tokens))


def test_a_kernel_that_compiles_for_each_shape_is_probed_only_within_a_budget(
    monkeypatch, tmp_path
):
    class Compiling(Family):
        @staticmethod
        def variants(weight, input_spec, grouping):
            return [type("Humming", (Sound,), {"name": Family.name})]

    def rows_probed_in_an_engine(seconds_for_each, folder, forced=""):
        probed, clock = [], count(step=seconds_for_each)
        monkeypatch.setenv(choice.VARIABLE, forced)
        monkeypatch.setattr(choice, "_faults", {})
        monkeypatch.setattr(budget, "_spent", defaultdict(float))
        monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: next(clock)))
        monkeypatch.setattr(choice, "matmul_fault", lambda _, x, *__: probed.append(len(x.packed)))
        for rows in 8, 16, 24, 32:
            weight = Layer((), CASES["w8a16"], torch.float32, rows).packed
            kernel = choice.choose_kernel(weight, None, folder)
            assert kernel.name == (Family.name if rows in probed else "portable")
        return probed

    monkeypatch.setattr(choice, "kernels", lambda: (Compiling, choice.Portable))
    assert rows_probed_in_an_engine(40, tmp_path) == [8, 16]
    # The next engine finds the binaries compiled, and must still choose the same kernels.
    assert rows_probed_in_an_engine(1, tmp_path) == [8, 16]
    assert rows_probed_in_an_engine(1, None) == [8, 16, 24, 32]
    assert rows_probed_in_an_engine(40, tmp_path, Family.name) == [8, 16, 24, 32]


def test_on_a_simulated_gpu_the_time_is_that_of_a_graph_s_replay(monkeypatch):
    """A call costs the host 100 microseconds, and the device 5. A replay costs only the latter."""
    events, costs = [], []

    def call():
        events.append("call")
        costs.append(0.105)

    def do_bench(timed, **_):
        costs.clear()
        timed()
        return sum(costs)

    graph = SimpleNamespace(
        capture_begin=lambda **_: events.append("begin"),
        capture_end=lambda: events.append("end"),
        replay=lambda: costs.append(0.005),
    )
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    monkeypatch.setattr("triton.testing.do_bench", do_bench)
    monkeypatch.setattr(timing, "_capture_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    assert timing.seconds(call, torch.device("cuda", 0)) == pytest.approx(5e-6)
    assert events == ["call", "begin", "call", "end"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("not while capturing")])
def test_a_kernel_that_cannot_be_timed_loses_but_is_timed_again(tmp_path, error):
    class Greedy(Sound):
        def forward(self, x, bias):
            raise error

    weight = Layer((), CASES["w8a8"], torch.float32).packed
    assert set(timing.fastest(timing.times_of([Greedy, Sound], weight, A8, None, tmp_path))) == {
        Sound
    }
    assert not list(tmp_path.iterdir())


def test_a_damaged_file_of_times_is_replaced(tmp_path):
    arguments = [Sound], Layer((), CASES["w8a8"], torch.float32).packed, A8, None, tmp_path
    timing.times_of(*arguments)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    times = timing.times_of(*arguments)
    assert times == timing.times_of(*arguments)
    assert len(times[Sound]) == 3


@pytest.mark.parametrize("shard", [Shard(192), Shard(192, 1, 2)], ids=str)
def test_a_quantizer_that_divides_in_float32_fails_its_probe(shard):
    class Wide(PortableQuantizer):
        def __call__(self, x, *static):
            codes = super().__call__(x.float(), *static).codes.to(x.dtype)
            return replace(super().__call__(x, *static), codes=codes)

    case = A8, shard, torch.bfloat16, torch.device("cpu")
    assert re.fullmatch(r"it has \d+ codes that differ", quantizer_fault(Wide, *case))
    assert choice.choose_quantizer(*case) is CpuQuantizer


def test_a_rotation_in_other_blocks_fails_its_probe():
    class Halved(PortableRotation):
        def __init__(self, spec, matrix):
            super().__init__(Rotation(spec.size // 2), matrix)

    assert "relative error" in rotation_fault(Halved, Rotation(32), torch.ones(1, 1), 64)


@pytest.mark.full
def test_a_kernel_that_a_vendor_gave_to_vllm_serves_through_its_selector(engines, tmp_path):
    whole_zero_points = LayerQuantization(PRESETS["w4a16"] | {"weight_group_size": 48})
    rows = [
        whole_zero_points,
        SCHEMES["w8a8"],
        LayerQuantization({"weight_bit_width": 4}),
        SCHEMES["w8a8-static-asym"],
    ]
    model = quantized_model("mistral", torch.bfloat16, rows)
    export(model, tmp_path)
    assert (
        failures(engines, model, tmp_path, "vendor.Recorder", {choice.VARIABLE: "vllm_mixed"}) == []
    )
    kernels = re.findall(r"qkv_proj \(.*\): (?:.* )?(\w+)$", engines.log, re.MULTILINE)
    assert kernels == ["vllm_mixed"] * 3 + ["cpu_w8a8"]  # the last has fractional zero-points


@pytest.mark.parametrize("name", [name for name in CASES if name != "w8a8-per-tensor"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_under_batch_invariance_each_layer_keeps_its_kernel(name, dtype, monkeypatch):
    """That kernel has then passed the probe's comparison of batches."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = Layer((), CASES[name], dtype)
    assert choice.choose_kernel(layer.packed, layer.case.input).name == layer.case.chosen
    assert batch_dependence(choice.Portable, layer.packed, layer.case.input, None) is None


def test_under_batch_invariance_nothing_is_timed_and_vllm_s_kernels_are_left_out(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(choice, "kernels", lambda: (Family, choice.Portable))
    monkeypatch.setattr(choice, "matmul_fault", lambda kind, *_: kind is Crashing and "it crashes")
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "times_of", lambda *_: pytest.fail("the kernels were timed"))
    weight = Layer((), CASES["w8a8"], torch.float32).packed
    assert choice.choose_kernel(weight, A8).name == "portable"
    monkeypatch.setenv(choice.VARIABLE, Family.name)
    assert choice.choose_kernel(weight, A8).name == GoodForFew.name


def test_the_probe_compares_batches_only_under_batch_invariance(monkeypatch):
    class SplitsSmallBatches(Sound):
        def forward(self, x, bias):
            parts = 1 + (len(x) < 16)
            pairs = zip(x.chunk(parts, 1), self.weight.dequantize().chunk(parts, 1), strict=True)
            return sum((linear(*pair) for pair in pairs), 0 if bias is None else bias)

    weight = Layer((), CASES["w4a16-ragged"], torch.float32).packed
    assert matmul_fault(SplitsSmallBatches, weight, None) is None
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert "is not batch-invariant" in matmul_fault(SplitsSmallBatches, weight, None)
