"""The fused activation quantizer for a GPU."""

from functools import cache

import torch
from torch import Tensor

from ...numerics.specs import ActivationSpec
from ..quantizers import FusedQuantizer, QuantizeArgs, byte_dtype, code_lookup
from . import launch as gpu

_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
# Values that one program holds at a time.
_TILE = 2048


def _bits(tensor: Tensor | None) -> Tensor | None:
    return (
        tensor
        if tensor is None
        else tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    )


@cache
def _narrow_lookup(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    narrow = byte_dtype(spec.element)
    return None if narrow is None else code_lookup(spec, dtype, device).to(narrow)


class TritonQuantizer(FusedQuantizer):
    name = "triton_quantizer"

    @staticmethod
    def supports(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> bool:
        return dtype in _DTYPES and not spec.float32_scale and gpu.runs_on(device)

    def _run(self, work: QuantizeArgs) -> tuple[Tensor, Tensor | None]:
        import triton.language as tl

        x, scale, groups = gpu.aligned(work.x), gpu.aligned(work.scale), work.scale.shape[1]
        narrow = None if self.with_values else _narrow_lookup(self.spec, x.dtype, x.device)
        codes = torch.empty_like(x, dtype=x.dtype if narrow is None else narrow.dtype)
        values = torch.empty_like(x) if self.with_values else None
        block = min(gpu.power_of_two(min(work.group_size, x.shape[1])), _TILE)
        block_groups = _TILE // block
        zero_point = None if work.zero_point is None else gpu.aligned(work.zero_point)
        tensors = {
            "x_at": x,
            "scale_at": scale,
            "zero_point_at": zero_point,
            "scales_at": work.scales,
            "lookup_at": code_lookup(self.spec, x.dtype, x.device),
            "narrow_lookup_at": narrow,
            "codes_at": codes,
            "values_at": values,
        }
        sizes = {
            "tokens": len(x),
            "columns": x.shape[1],
            "groups": groups,
            "scale_pitch": groups if len(scale) > 1 else 0,
            "group_size": work.group_size,
            "skipped": work.skipped,
            "dtype": getattr(tl, _DTYPES[x.dtype]),
            "block_groups": block_groups,
            "block": block,
            # A fused multiply-add would round once where Brevitas rounds twice.
            "enable_fp_fusion": False,
        }
        grid = (gpu.ceil_div(len(x) * groups, block_groups),)
        gpu.launch("quantize", grid, {key: _bits(t) for key, t in tensors.items()} | sizes)
        return codes, values
