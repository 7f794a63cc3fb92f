"""A kernel serves only once it has been seen to be right, and the user has the last word."""

import re
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear

from brevitas_vllm import RefusedError, export
from brevitas_vllm.kernels import choice
from brevitas_vllm.kernels.base import Grouping, values_of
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
from brevitas_vllm.quantization.presets import FORMATS
from brevitas_vllm_fixtures.building import LayerQuantization, quantized_model
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.comparing import failures
from tests.support.kernels.candidates import Crashing, Family, GoodForFew, Sound
from tests.support.kernels.imitations import fast_accumulation, machete_weights, stream_k
from tests.support.kernels.layers import A8, CASES, INT4, Layer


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
    whole_zero_points = LayerQuantization(FORMATS["w4a16"] | {"weight_group_size": 48})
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
