"""Scale search and Qronos on one weight, and what Brevitas makes of the result."""

import pytest
import torch

from brevitas_vllm.numerics.specs import IntFormat
from brevitas_vllm.quantization.presets import E2M1, E4M3, PRESETS, WeightFormat
from brevitas_vllm.quantization.solving.budget import formats_near
from brevitas_vllm.quantization.solving.handover import LayerPlan, brevitas_layer
from brevitas_vllm.quantization.solving.qronos import (
    corrected_for_drift,
    curvature_of,
    round_by_gptq,
)
from brevitas_vllm.quantization.solving.scales import (
    nearest_codes,
    round_to_nearest,
    search_scales,
)

INT4 = WeightFormat(IntFormat(4, signed=False), 32)
FORMATS = sorted({each.weight for each in PRESETS.values()} | set(formats_near(4)), key=str)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(tokens, columns):
    sizes = normal(columns, seed=3).exp()
    return (
        normal(tokens, 8, seed=1) @ normal(8, columns, seed=2) + normal(tokens, columns)
    ) * sizes


def test_minifloats_round_to_the_nearest_code():
    x = 40 * normal(5000) * normal(5000, seed=1) ** 3
    assert torch.equal(
        nearest_codes(x.clone(), E4M3), x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    )
    x, codes = 3 * normal(5000), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = codes[(x.abs()[:, None] - codes).abs().argmin(1)] * x.sign()
    assert torch.equal(nearest_codes(x, E2M1), expected)


def test_gptq_in_blocks_equals_solving_afresh_after_each_column():
    weight, curvature = normal(6, 150), curvature_of([(x := correlated(600, 150), None)])
    scales = search_scales(weight, curvature.importance, INT4, torch.float32)
    hessian = (x.T @ x / len(x)).double().diagonal_scatter(curvature.mean_square.double())
    expected, order = weight.double(), curvature.order.tolist()
    for done, column in enumerate(order, 1):
        scale, zero = scales.scale[:, column // 32, 0], scales.zero_point[:, column // 32, 0]
        codes = (expected[:, column] / scale + zero).round().clamp(0, 15)
        expected[:, column] = (codes - zero) * scale
        fixed, free = order[:done], order[done:]
        pull = hessian[free][:, fixed] @ (weight - expected)[:, fixed].T
        expected[:, free] = weight[:, free] + torch.linalg.solve(hessian[free][:, free], pull).T
    torch.testing.assert_close(round_by_gptq(weight, INT4, scales, curvature), expected.float())


def test_each_method_lowers_the_error_of_the_output():
    weight, x = normal(32, 96), correlated(4000, 96)
    y = x + 0.1 * x.roll(1, 1).clamp(-3, 3) + 0.05 * x.std(0) * normal(*x.shape, seed=4)
    curvature = curvature_of(zip(y.split(1500), x.split(1500), strict=True))

    def solved(target):
        scales = search_scales(target, curvature.importance, INT4, torch.float32)
        return round_by_gptq(target, INT4, scales, curvature)

    searched = search_scales(weight, torch.ones(96), INT4, torch.float32)
    results = (
        round_to_nearest(weight, INT4, searched),
        solved(weight),
        solved(corrected_for_drift(weight, curvature)),
    )
    nearest, gptq, qronos = ((x @ weight.T - y @ each.T).square().sum() for each in results)
    assert qronos < 0.9 * gptq < 0.9 * 0.8 * nearest


@pytest.mark.parametrize("x", [torch.zeros(4, 40), torch.eye(40)[:1], 1e4 * torch.ones(3, 40)])
def test_inputs_that_span_little_give_a_finite_weight_near_the_float_one(x):
    weight, curvature = normal(4, 40), curvature_of([(x, x)])
    scales = search_scales(weight, curvature.importance, INT4, torch.float32)
    result = round_by_gptq(corrected_for_drift(weight, curvature), INT4, scales, curvature)
    assert (result - weight).norm() < 0.2 * weight.norm()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)]
)
def test_brevitas_finds_the_solved_weight_again(dtype):
    weight = 0.05 * normal(8, 200) * normal(8, 1, seed=1).exp()
    weight[0], weight[1, :64], weight[2] = 0, 0, weight[2].abs()
    for form in FORMATS:
        scales = search_scales(weight, torch.ones(200), form, dtype)
        solved = round_to_nearest(weight, form, scales).to(dtype)
        found = {"scale": scales.scale, "zero_point": scales.zero_point}
        tensors = {
            key: (x if form.group_size else x[:, 0]).to(dtype)
            for key, x in found.items()
            if x is not None
        }
        layer, _ = brevitas_layer(LayerPlan(form), {"weight": solved, **tensors})
        theirs = layer.quant_weight().value
        if form.element == IntFormat(8):
            # bfloat16 has eight significant bits, so Brevitas may find the next code.
            assert ((theirs - solved).abs() <= 2 * scales.scale.abs().amax(1)).all(), form
        else:
            assert torch.equal(theirs, solved), form
        assert (theirs - weight).norm() < 2.0 ** (1 - min(form.element.bits, 6)) * 2 * weight.norm()


def test_nvfp4_scales_are_e4m3_times_one_power_of_two():
    weight = normal(64, 64) * normal(64, 1, seed=1).mul(4).exp()
    form = PRESETS["nvfp4a16"].weight
    scale = search_scales(weight, torch.ones(64), form, torch.bfloat16).scale
    for largest in 256, 16:  # The second is for a layer that is fused with a much larger one.
        local = scale * (largest / scale.max()).log2().floor().exp2()
        assert torch.equal(local.to(torch.float8_e4m3fn).float(), local)
