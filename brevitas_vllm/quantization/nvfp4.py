"""NVFP4's input quantizer, which Brevitas does not ship, built from Brevitas' own parts."""

import math
from functools import cache
from typing import Any

from brevitas.core.restrict_val import QuantRestrictValue
from brevitas.inject import value
from brevitas.quant.float_quant_ocp import Fp8e4m3OCPActPerTensorFloat
from brevitas_examples.common.generative.quantizers import Fp8e4m3OCPDynamicActPerGroupFloat

from ..errors import RefusedError

GROUP_SIZE = 16
_LARGEST_CODE = 6.0  # of e2m1
_LARGEST_SCALE, _SMALLEST_SCALE = 448.0, 2.0**-9  # of OCP e4m3
# An input may be this many times the largest in calibration before it is clipped.
_HEADROOM = 2
# With a smaller global scale, float16 would round the smallest group scale to zero.
_LOWEST_EXPONENT = -15


def input_quantizer(largest: float) -> Any:
    """e2m1 in dynamic groups of 16, with scales that are e4m3 times a static power of two.

    `largest` is the largest magnitude of the layer's input in calibration.
    """
    if not math.isfinite(largest):
        raise RefusedError(f"NVFP4 cannot scale an input that reached {largest} in calibration.")
    needed = _HEADROOM * largest / (_LARGEST_CODE * _LARGEST_SCALE)
    return _with_global_scale(2.0 ** math.ceil(math.log2(max(needed, 2.0**_LOWEST_EXPONENT))))


@cache
def _with_global_scale(global_scale: float) -> Any:
    of_scales = Fp8e4m3OCPActPerTensorFloat.let(
        scaling_impl_type="const", scaling_init=_LARGEST_SCALE * global_scale
    )

    # This is a function so that each layer gets modules of its own, which it may cast and move.
    def quantize_scales() -> QuantRestrictValue:
        return QuantRestrictValue(of_scales.tensor_quant, (), None)

    return Fp8e4m3OCPDynamicActPerGroupFloat.let(
        bit_width=4,
        exponent_bit_width=2,
        mantissa_bit_width=1,
        group_size=GROUP_SIZE,
        group_dim=-1,
        restrict_scale_threshold_impl=value(quantize_scales),
        # A group of zeros would otherwise get a scale of zero, and codes that are NaN.
        scaling_min_val=_LARGEST_CODE * _SMALLEST_SCALE * global_scale,
    )
