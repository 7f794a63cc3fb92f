"""The fused activation quantizer for a CPU."""

from importlib.util import find_spec

import torch
from torch import Tensor

from ...numerics.activations import Gather, dynamic_parameters
from ...numerics.sharding import Shard
from ...numerics.specs import ActivationSpec
from ...numerics.tensors import Quantized
from ..quantizers import (
    QuantizerKernel,
    checked_global_scale,
    code_lookup,
    scale_lookup,
    without_padding,
)
from .panels import address, loops
from .threads import run

# Below this many values, waking the other threads takes longer than the work.
_PARALLEL_VALUES = 1 << 15
_KIND = torch.bfloat16, torch.device("cpu")


class CpuQuantizer(QuantizerKernel):
    """The loop finds a scale that is a group's absolute maximum. torch computes any other."""

    name = "cpu_quantizer"

    def __init__(self, spec: ActivationSpec, shard: Shard, gather: Gather | None) -> None:
        super().__init__(spec, shard, gather)
        size, rule = spec.group_size or shard.width, spec.dynamic
        is_local = not (spec.depends_on_batch or shard.cuts(spec.group_size))
        self._finds_scales = (
            rule and rule.statistic == "absmax" and is_local and not spec.zero_point
        )
        self._groups = shard.group_count(spec.group_size)
        # The tables are cached for the life of the process, so their addresses stay valid.
        scales = scale_lookup(spec, *_KIND) if self._finds_scales else None
        tables = address(scales), address(code_lookup(spec, *_KIND))
        self._fields = shard.size, size, shard.start % size, *tables

    @staticmethod
    def supports(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> bool:
        fits = (device.type, dtype) == ("cpu", torch.bfloat16) and not spec.float32_scale
        return fits and find_spec("numba") is not None

    def _quantize(
        self, x: Tensor, scale: Tensor | None, zero_point: Tensor | None, is_padding: Tensor | None
    ) -> Quantized:
        spec, x, tokens = self.spec, without_padding(x, is_padding).contiguous(), x.shape[0]
        global_scale = None
        if self._finds_scales:
            global_scale = checked_global_scale(spec, scale, x)
            scale = x.new_empty((tokens, self._groups))
        else:
            if spec.dynamic:
                scale, zero_point = dynamic_parameters(
                    x, spec, spec.dynamic, self.shard, self._gather, scale
                )
            assert scale is not None, "a static quantizer needs its scale"
            scale = torch.atleast_2d(scale).contiguous()
            zero_point = None if zero_point is None else torch.atleast_2d(zero_point).contiguous()
        if not (x.is_cpu and x.dtype is scale.dtype is torch.bfloat16):
            raise ValueError(f"{self.name} takes bfloat16 on the CPU, not {x.dtype} on {x.device}")
        codes, values = torch.empty_like(x), torch.empty_like(x) if self.with_values else None
        pitch = self._groups if scale.shape[0] > 1 else 0
        inputs = tokens, pitch, x.data_ptr(), scale.data_ptr(), address(zero_point)
        shared = address(global_scale), global_scale is not None and global_scale.numel() > 1
        fields = *self._fields, *inputs, *shared, codes.data_ptr(), address(values)
        threads = torch.get_num_threads() if x.numel() >= _PARALLEL_VALUES else 1
        run(loops().quantize_loop(), fields, threads)
        return Quantized(codes, scale, zero_point, spec.group_size, self.shard, values)
