import gfloat
import pytest
import torch
from gfloat import formats
from torch.nn.functional import linear

from brevitas_vllm.numerics.bounds import bound_from, compare_relative, output_bound, router_bound
from brevitas_vllm.numerics.packing import code_table, pack, to_patterns
from brevitas_vllm.numerics.specs import FloatFormat, IntFormat, Scheme, WeightSpec

WEIGHT_ONLY = Scheme(WeightSpec(IntFormat(8), "channel"))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FloatFormat(4, 3, 7, 448), formats.format_info_ocp_e4m3),
        (FloatFormat(5, 2, 15, 57344), formats.format_info_ocp_e5m2),
        (FloatFormat(3, 2, 3, 28), formats.format_info_ocp_e3m2),
        (FloatFormat(2, 3, 1, 7.5), formats.format_info_ocp_e2m3),
        (FloatFormat(2, 1, 1, 6), formats.format_info_ocp_e2m1),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_minifloats_have_the_bit_patterns_of_the_ocp_standard(ours, theirs):
    expected = torch.tensor([gfloat.decode_float(theirs, i).fval for i in range(1 << ours.bits)])
    table, finite = code_table(ours, torch.float32, torch.device("cpu")), expected.isfinite()
    assert torch.equal(table[finite], expected[finite])
    assert table[~finite].isnan().all()
    unique = finite & (expected != 0)
    assert torch.equal(to_patterns(expected[unique], ours), unique.nonzero().flatten().int())


def test_the_layout_of_bits_is_fixed():
    patterns = to_patterns(torch.tensor([[1.0, -2, 3, -4]]), IntFormat(3))
    assert pack(patterns, 3).tolist() == [[0b11_110_001, 0b0000_100_0]]


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def operands(request):
    generator = torch.Generator().manual_seed(0)
    shapes = (5, 512), (64, 512), (64,)
    return [torch.randn(shape, generator=generator).to(request.param) for shape in shapes]


def test_rounded_partial_sums_are_inside_the_bound(operands):
    x, weight, bias = operands
    halves = linear(x[:, :256], weight[:, :256], bias), linear(x[:, 256:], weight[:, 256:])
    bound = output_bound(x, weight, bias, WEIGHT_ONLY, ranks=2)
    distances = bound.compare(halves[0].double() + halves[1], linear(x, weight, bias))
    assert [distance.ok for distance in distances.values()] == [True, True]


def test_a_wrong_scale_is_outside_the_bound(operands):
    expected = linear(*operands)
    factor = 1 + max(8 * torch.finfo(expected.dtype).eps, 1e-5)
    assert not output_bound(*operands, WEIGHT_ONLY).compare(expected * factor, expected)["rms"].ok


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_never_passes(operands, value):
    expected = linear(*operands)
    actual = expected.clone()
    actual[1, 2] = value
    distances = output_bound(*operands, WEIGHT_ONLY).compare(actual, expected)
    assert [distance.ok for distance in distances.values()] == [False, False]
    # Nor may it widen the measured bound, when the reference has it too.
    assert not compare_relative(actual, expected, bound_from(actual, expected)).ok


def test_a_router_s_bound_covers_logits_whose_rounded_scores_tie():
    """vLLM's grouped routing chooses among scores in the model's dtype."""
    logits = torch.tensor([[0.1727, 0.0978, -0.0126, 0.1339, 0.1742, 0.1716]])
    scores = logits.bfloat16().softmax(1)[0]
    assert scores[0] == scores[4]
    bound = float(router_bound(logits, torch.eye(6), torch.bfloat16))
    assert logits[0, 4] - logits[0, 0] < 2 * bound < 0.01
