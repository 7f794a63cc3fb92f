"""Fused activation quantizers, which reproduce Brevitas' codes with lookup tables.

A 16-bit dtype has only 65,536 values, so torch runs Brevitas' own steps on all of them once, on the
device. One table maps a peak (a largest magnitude) to its scale, and another maps a scaled value to
its code. A fused loop then only divides, adds and rounds as IEEE 754 says, and needs no logarithm.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from ..numerics.activations import Gather, dynamic_parameters, quantize, scale_of_peaks, to_codes
from ..numerics.sharding import Shard
from ..numerics.specs import ActivationSpec, Element, FloatFormat, IntFormat, ScaleRule
from ..numerics.tensors import Quantized

E4M3 = FloatFormat(4, 3, 7, 448.0)


def byte_dtype(element: Element) -> torch.dtype | None:
    """The one-byte dtype in which matrix units multiply these codes, if there is one."""
    if isinstance(element, IntFormat):
        return torch.int8 if element.min_value >= -128 and element.max_value <= 127 else None
    return torch.float8_e4m3fn if element == E4M3 else None


def _every_value(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(1 << 16, dtype=torch.int32, device=device).short().view(dtype)


@cache
def code_lookup(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> Tensor:
    return to_codes(_every_value(dtype, device), spec)


@cache
def scale_lookup(rule: ScaleRule, dtype: torch.dtype, device: torch.device) -> Tensor:
    return scale_of_peaks(_every_value(dtype, device)[: 1 << 15], rule)


class QuantizerKernel(ABC):
    """Quantizes one rank's columns. A static scale is a scalar, or one for each token."""

    name: ClassVar[str]

    def __init__(self, spec: ActivationSpec, shard: Shard, gather: Gather | None) -> None:
        self.spec, self.shard, self._gather = spec, shard, gather
        # Whether a matmul kernel will need the dequantized values as well as the codes.
        self.with_values = False

    @staticmethod
    @abstractmethod
    def supports(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> bool: ...

    @abstractmethod
    def __call__(self, x: Tensor, scale: Tensor | None, zero_point: Tensor | None) -> Quantized: ...


class PortableQuantizer(QuantizerKernel):
    name = "portable"

    @staticmethod
    def supports(spec: ActivationSpec, dtype: torch.dtype, device: torch.device) -> bool:
        return True

    def __call__(self, x: Tensor, scale: Tensor | None, zero_point: Tensor | None) -> Quantized:
        return quantize(x, self.spec, scale, zero_point, shard=self.shard, gather=self._gather)


@dataclass(frozen=True)
class QuantizeArgs:
    """One run of a fused loop over contiguous tensors. `scale` is [tokens or 1, groups]."""

    x: Tensor
    scale: Tensor
    zero_point: Tensor | None
    group_size: int
    skipped: int  # columns of the first group that belong to earlier ranks
    scales: Tensor | None  # `scale_lookup`'s table; if given, the loop fills `scale` from it


class FusedQuantizer(QuantizerKernel):
    """Quantizes in one compiled loop.

    The loop also computes dynamic scales that depend only on an absolute maximum within this rank's
    shard. For other dynamic scales, torch computes them first.
    """

    def __init__(self, spec: ActivationSpec, shard: Shard, gather: Gather | None) -> None:
        super().__init__(spec, shard, gather)
        self._size = spec.group_size or shard.width
        by_peak = spec.dynamic is not None and spec.dynamic.statistic == "absmax"
        simple = by_peak and not (spec.zero_point or spec.depends_on_batch)
        self._finds_scales = simple and not shard.cuts(spec.group_size)

    @abstractmethod
    def _run(self, work: QuantizeArgs) -> tuple[Tensor, Tensor | None]:
        """Returns the codes, and their dequantized values if `with_values` is set."""

    def __call__(self, x: Tensor, scale: Tensor | None, zero_point: Tensor | None) -> Quantized:
        spec, shard, scales = self.spec, self.shard, None
        if x.shape[1:] != (shard.size,):
            raise ValueError(f"{self.name} takes [tokens, {shard.size}], not {list(x.shape)}")
        if spec.dynamic and self._finds_scales:
            scale = x.new_empty(len(x), shard.group_count(spec.group_size))
            scales = scale_lookup(spec.dynamic, x.dtype, x.device)
        elif spec.dynamic:
            scale, zero_point = dynamic_parameters(x, spec, spec.dynamic, shard, self._gather)
        assert scale is not None, "a static quantizer needs its scale"
        scale = torch.atleast_2d(scale).contiguous()
        if zero_point is not None:
            zero_point = torch.atleast_2d(zero_point).contiguous()
        work = QuantizeArgs(
            x.contiguous(), scale, zero_point, self._size, shard.start % self._size, scales
        )
        codes, values = self._run(work)
        return Quantized(codes, scale, zero_point, spec.group_size, shard, values)
