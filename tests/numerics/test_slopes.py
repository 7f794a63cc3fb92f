"""The slope of an op's errors, and the sums that check the rows which were not kept."""

import pytest
import torch
from torch.nn.functional import linear

from brevitas_vllm.numerics.linear import Evaluation
from brevitas_vllm.numerics.row_sums import compare_row_sums, row_sums
from brevitas_vllm.numerics.slopes import compare_slope, slope_sums

BF16 = torch.bfloat16


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def slope(actual, expected, direction=None):
    return compare_slope(slope_sums(actual.to(BF16), expected, direction), BF16, expected.shape[1])


@pytest.mark.parametrize("gain", [-0.003, 0.003])
def test_a_gain_is_measured_beside_values_that_are_a_thousand_times_larger(gain):
    expected = noise(32, 512)
    expected[0, 7] = 3e4
    assert slope(expected, expected).ok
    found = slope(expected * (1 + gain), expected)
    assert (found.ok, found.is_negative) == (False, gain < 0)
    assert found.error == pytest.approx(abs(gain), rel=0.05)


def test_a_slope_along_another_direction_is_no_gain():
    expected, direction = noise(32, 512), noise(32, 512, seed=1)
    assert slope(expected + direction * 0.003, expected).ok
    assert not slope(expected + direction * 0.003, expected, direction).ok


@pytest.mark.parametrize("shape", [(16, 1), (1, 16)])
def test_a_factor_that_a_row_or_a_column_shares_is_one_rounding_and_not_many(shape):
    for seed in range(20):
        expected = noise(*(4096 if size == 1 else size for size in shape), seed=seed)
        factors = noise(*shape, seed=seed + 1).exp()
        assert slope(expected * factors.to(BF16) / factors, expected).ok


def test_a_few_rows_give_no_slope():
    assert slope(noise(7, 512) * 2, noise(7, 512)) is None


@pytest.mark.parametrize("row", [None, 0, 500, 1039])
def test_the_sums_show_one_wrong_row_among_a_thousand(row):
    x, weight, bias = (each.to(BF16) for each in (noise(1040, 256), noise(64, 256), noise(64) * 9))
    x[3] *= 1000
    output = linear(x, weight, bias)
    if row is not None:
        output[row] *= 1.2
    layer = Evaluation(x, weight, output, output, bias)
    distance = compare_row_sums(row_sums(x, x, output), layer, slice(None), torch.arange(64), 0.011)
    assert distance.ok == (row is None)


@pytest.mark.parametrize("rows", [16, 64, 700])
def test_the_sums_show_two_rows_that_have_changed_places(rows):
    x, weight = noise(rows, 256).to(BF16), noise(64, 256).to(BF16)
    output = linear(x, weight)
    layer = Evaluation(x, weight, output, output, None)
    for row in range(min(rows, 64) - 1):
        swapped = output.clone()
        swapped[[row, row + 1]] = output[[row + 1, row]]
        sums = row_sums(x, x, swapped)
        assert not compare_row_sums(sums, layer, slice(None), torch.arange(64), 0.011).ok
