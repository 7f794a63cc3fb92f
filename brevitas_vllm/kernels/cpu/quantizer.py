"""The fused activation quantizer for a CPU."""

from importlib.util import find_spec

import torch
from torch import Tensor

from ...numerics.specs import ActivationSpec
from ..quantizers import FusedQuantizer, QuantizeArgs, code_lookup
from .panels import Quantization, address, loops
from .threads import run

# Below this many values, waking the other threads takes longer than the work.
_PARALLEL_VALUES = 1 << 15


class CpuQuantizer(FusedQuantizer):
    name = "cpu_quantizer"

    @staticmethod
    def supports(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> bool:
        fits = (device.type, dtype) == ("cpu", torch.bfloat16) and not spec.float32_scale
        return fits and find_spec("numba") is not None

    def _run(self, work: QuantizeArgs) -> tuple[Tensor, Tensor | None]:
        x, scale = work.x, work.scale
        if not x.is_cpu or {x.dtype, scale.dtype} != {torch.bfloat16}:
            raise ValueError(f"{self.name} takes bfloat16 on the CPU, not {x.dtype} on {x.device}")
        codes, values = torch.empty_like(x), torch.empty_like(x) if self.with_values else None
        tensors = x, scale, work.zero_point, work.scales, code_lookup(self.spec, x.dtype, x.device)
        job = Quantization(
            len(x),
            x.shape[1],
            work.group_size,
            work.skipped,
            scale.shape[1] if len(scale) > 1 else 0,
            *map(address, (*tensors, codes, values)),
        )
        threads = torch.get_num_threads() if x.numel() >= _PARALLEL_VALUES else 1
        run(loops().quantization(), job, threads)
        return codes, values
