"""The Triton matmul for one-byte codes on both sides."""

import torch
from torch import Tensor

from ...numerics.specs import ActivationSpec
from ...numerics.tensors import PackedWeight, Quantized
from ..base import Routing
from ..byte_codes import byte_codes, byte_dtype, byte_weight, multiplies_bytes, split_zero_point
from . import launch as gpu
from .matmul import DTYPES, TritonMatmul
from .tiles import gpu_of


class TritonScaled(TritonMatmul):
    """Multiplies int8 or FP8 codes on the matrix units that take them."""

    name = "triton_scaled"
    program = "scaled_matmul"
    takes_codes = True
    keeps_layout = True
    codes: Tensor

    def __init__(self, weight: PackedWeight, input_spec: ActivationSpec | None) -> None:
        super().__init__(weight, input_spec)
        assert input_spec is not None
        self._input_element = input_spec.element
        codes, scale, nearest, rest, row_sums = byte_weight(weight), weight.scale, None, None, None
        self.table = "fp8" if codes.is_floating_point() else "int8"
        if codes.is_floating_point() and self._gpu.fp8 == torch.float8_e4m3fnuz:
            # There, the same bits are half the number on each side, and negative zero's are NaN.
            codes = weight.packed.masked_fill(weight.packed == 0x80, 0).view(self._gpu.fp8)
            scale = 4 * scale.float()
        if weight.zero_point is not None:
            nearest, rest = split_zero_point(weight.zero_point, weight.spec.element)
        if input_spec.zero_point:
            row_sums = codes.sum(1, keepdim=True, dtype=torch.int32)
            row_sums = row_sums if nearest is None else row_sums - self._columns * nearest
        self._keep(codes=codes, scale=scale, nearest=nearest, rest=rest, row_sums=row_sums)

    @staticmethod
    def supports(weight: PackedWeight, input_spec: ActivationSpec | None) -> bool:
        device, fits = weight.packed.device, multiplies_bytes(weight, input_spec)
        return (
            fits
            and weight.scale.dtype in DTYPES
            and gpu.runs_on(device)
            and (byte_dtype(weight.spec.element) == torch.int8 or gpu_of(device).fp8 is not None)
        )

    def forward(
        self, x: Tensor | Quantized, bias: Tensor | None, routing: Routing | None = None
    ) -> Tensor:
        assert isinstance(x, Quantized)
        x, tile = byte_codes(x, self._input_element), self._tile(len(x.codes), routing, 8, 8, 64)
        own = "scale", "nearest", "rest", "row_sums"
        arguments = {
            "weight_at": self.codes,
            **{f"{name}_at": getattr(self, name) for name in own},
            "x_scale_at": x.token_scale,
            "x_nearest_at": x.nearest,
            "x_rest_at": x.rest,
            "ragged": self._columns % tile.block_columns != 0,
            # With one `mma.sync` product in its loop, Triton prefetches the operands into
            # registers, and then takes them apart byte by byte.
            "parts": 2 if self._gpu.architecture == "sm_80" else 1,
        }
        trips = gpu.ceil_div(self._columns, tile.block_columns)
        return self._launch(x.codes.view(self.codes.dtype), bias, routing, tile, trips, arguments)
