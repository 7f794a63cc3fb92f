"""Each kind of benchmark refuses to time a kernel with a planted fault."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

from benchmarks import experts
from benchmarks import test_activations as activations
from benchmarks import test_attention as attention
from benchmarks.cases import EXPERT_SCHEMES, FORMATS
from benchmarks.checks import WrongError, error_share
from benchmarks.float_experts import FloatExperts
from benchmarks.oracles import brevitas_layer
from brevitas_vllm.exporting.live.layers import export_layer
from brevitas_vllm.exporting.live.quant_model import QuantModule
from brevitas_vllm.kernels.attention import PortableAttention
from brevitas_vllm.kernels.portable import PortableRotation
from brevitas_vllm.kernels.quantizers import PortableQuantizer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_the_preset_of_its_name(name):
    layer, _ = export_layer("a", QuantModule(brevitas_layer(name, 8, 256), 256), torch.bfloat16)
    assert layer.scheme == FORMATS[name]


class CoarseQuantizer(PortableQuantizer):
    def _quantize(self, *arguments):
        right = super()._quantize(*arguments)
        return replace(right, codes=right.codes.div(2).round() * 2)


class SwappingRotation(PortableRotation):
    def forward(self, x):
        return super().forward(x).roll(1, 1)


class UnquantizedSoftmax(PortableAttention):
    def __init__(self, shape, softmax):
        super().__init__(shape, None)


@pytest.mark.parametrize(
    ("module", "chooser", "wrong", "case"),
    [
        (activations, "quantizer", lambda *_: CoarseQuantizer, ("w8a8", 1)),
        (activations, "rotation", lambda *given: SwappingRotation(*given[:2]), ("by_32", 1)),
        (attention, "attention", UnquantizedSoftmax, ("fp8_cache", "decode_1")),
    ],
    ids=["quantizer", "rotation", "attention"],
)
def test_a_wrong_kernel_is_not_timed(monkeypatch, module, chooser, wrong, case):
    benchmark, shares = getattr(module, f"test_{chooser}"), []

    def time(*_, error_share, **__):
        shares.append(error_share)

    benchmark(time, *case)
    monkeypatch.setattr(module, f"choose_{chooser}", wrong)
    with pytest.raises(WrongError):
        benchmark(time, *case)
    assert len(shares) == 1


def routed(tokens=5):
    scores, ids = torch.randn(tokens, 4).topk(2)
    return torch.randn(tokens, 64).bfloat16(), scores.softmax(1), ids.int()


@pytest.mark.parametrize("fault", ["weights", "routing weights", "activation"])
@pytest.mark.full
def test_a_wrong_block_of_experts_is_not_timed(fault):
    def block():
        return experts.Block(EXPERT_SCHEMES["mxfp4_rotated"], experts.Sizes(4, 2, 64, 32))

    right, (x, weights, ids) = block(), routed()
    traced = experts.traced(right.served(), x, weights, ids)
    assert error_share(right.distances(*traced, x, weights, ids)) <= 1
    served = (block() if fault == "weights" else right).served()
    if fault == "activation":
        served.activation = lambda x: x.chunk(2, 1)[0].relu() * x.chunk(2, 1)[1]
    given = weights.flip(1) if fault == "routing weights" else weights
    with pytest.raises(WrongError):
        error_share(right.distances(*experts.traced(served, x, given, ids), x, weights, ids))


@pytest.mark.parametrize("grouped", [False, True])
def test_the_float_block_does_all_the_work(grouped):
    (x, weights, ids), gate_up, down = routed(), torch.randn(4, 64, 64), torch.randn(4, 64, 32)
    gate, up = torch.einsum("tkrc,tc->tkr", gate_up[ids], x.float()).chunk(2, 2)
    expected = torch.einsum("tkrc,tkc,tk->tr", down[ids], silu(gate) * up, weights)
    actual = FloatExperts(gate_up, down, ids.long(), grouped)(x.float(), weights)
    assert (actual - expected).norm() < 1e-5 * expected.norm()
