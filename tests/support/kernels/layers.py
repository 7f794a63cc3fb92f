"""Layers for testing kernels, on operands that are worked out here from raw codes. Only torch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from brevitas_vllm.numerics.activations import quantize
from brevitas_vllm.numerics.bounds import output_bound
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import (
    ActivationSpec,
    FloatFormat,
    IntFormat,
    ScaleQuantizer,
    ScaleRule,
    Scheme,
    WeightSpec,
)
from brevitas_vllm.numerics.tensors import PackedWeight, Quantized

INT8, UINT8, INT4, UINT4 = (IntFormat(bits, signed) for bits in (8, 4) for signed in (True, False))
E2M1, E4M3 = FloatFormat(2, 1, 1, 6.0), FloatFormat(4, 3, 7, 448.0)
W8, U8 = WeightSpec(INT8, "channel"), WeightSpec(UINT8, "channel", zero_point=True)
U4 = WeightSpec(UINT4, "group", 128, zero_point=True)
U4_32 = replace(U4, group_size=32)
A8 = ActivationSpec(INT8, "token", dynamic=ScaleRule("absmax", 128.0, 1e-4))
UA8 = ActivationSpec(
    UINT8, "token", dynamic=ScaleRule("range", 255.0, 1e-4), zero_point="fractional"
)
LOG2_GUARD = torch.finfo(torch.float32).tiny
_MX_RULE = ScaleRule("absmax", 4.0, 1e-4, "floor", minimum_first=True)
MXFP4 = ActivationSpec(E2M1, "group", 32, _MX_RULE, log2_guard=LOG2_GUARD)
E4M3_SCALES = ScaleQuantizer(E4M3, log2_guard=LOG2_GUARD)
_NV_RULE = ScaleRule("absmax", 6.0, quantizer=replace(E4M3_SCALES, nonzero=True))
NVFP4 = ActivationSpec(E2M1, "group", 16, _NV_RULE, log2_guard=LOG2_GUARD)
STATIC = ActivationSpec(INT8, "tensor")


@dataclass(frozen=True)
class Case:
    chosen: str  # on a CPU
    weight: WeightSpec
    input: ActivationSpec | None
    shard: Shard
    fractional: bool = True


CASES = {
    "w8a8": Case("cpu_w8a8", W8, A8, Shard(576)),
    "w8a8-static": Case("cpu_w8a8", WeightSpec(INT8, "tensor"), STATIC, Shard(64)),
    "w8a8-per-tensor": Case("cpu_w8a8", W8, replace(A8, granularity="tensor"), Shard(72)),
    "w8a8-shard": Case("cpu_w8a8", W8, A8, Shard(384, 1, 2)),
    "w8a8-zero-points": Case("cpu_w8a8", U8, UA8, Shard(192)),
    "w8a8-whole-zero-points": Case(
        "cpu_w8a8", U8, replace(UA8, zero_point="integer"), Shard(192), fractional=False
    ),
    "w8a8-static-zero-point": Case(
        "cpu_w8a8", W8, ActivationSpec(UINT8, "tensor", zero_point="fractional"), Shard(64)
    ),
    "w4a16-ragged": Case("cpu_decode", U4, None, Shard(576), fractional=False),
    "w4a16-fractional": Case("cpu_decode", U4, None, Shard(1536)),
    "w4a16-small-groups": Case("cpu_decode", U4_32, None, Shard(64)),
    "w4a16-cut-group": Case("cpu_decode", U4, None, Shard(576, 1, 2)),
    "w4a16-inside-a-group": Case("cpu_decode", U4, None, Shard(128, 2, 4)),
    "w4a16-signed": Case("cpu_decode", WeightSpec(INT4, "channel"), None, Shard(200)),
    "w4a16-signed-zero-point": Case("cpu_decode", replace(U4_32, element=INT4), None, Shard(192)),
    "w4a16-per-tensor": Case("cpu_decode", WeightSpec(UINT4, "tensor"), None, Shard(8)),
    "w8a16": Case("cpu_decode", W8, None, Shard(576)),
    "w8a16-groups": Case("cpu_decode", replace(U4_32, element=UINT8), None, Shard(384, 3, 4)),
    "odd-columns": Case("portable", W8, A8, Shard(67)),
    "odd-groups": Case("portable", replace(U4, group_size=12), None, Shard(64, 1, 2)),
    "w8a8-groups": Case("cpu_decode", WeightSpec(INT8, "group", 32), A8, Shard(64)),
    "w8a8-input-groups": Case(
        "cpu_decode", W8, replace(A8, granularity="group", group_size=32), Shard(64)
    ),
    "w4a8": Case("cpu_decode", U4_32, A8, Shard(64)),
    "int3-cut-byte": Case("portable", WeightSpec(IntFormat(3), "group", 8), None, Shard(66, 1, 2)),
    "uint5": Case("cpu_decode", replace(U8, element=IntFormat(5, False)), None, Shard(64)),
    **{
        f"int{bits}": Case(
            "cpu_decode", WeightSpec(IntFormat(bits), "group", 32), None, Shard(192, 1, 2)
        )
        for bits in (2, 3, 6, 7)
    },
    "e3m2": Case("cpu_decode", WeightSpec(FloatFormat(3, 2, 3, 28.0), "channel"), None, Shard(48)),
    "e5m2": Case(
        "cpu_decode", WeightSpec(FloatFormat(5, 2, 16, 57344.0), "channel"), None, Shard(48)
    ),
    "mxfp4": Case("cpu_decode", WeightSpec(E2M1, "group", 32), MXFP4, Shard(96)),
    "nvfp4": Case("cpu_decode", WeightSpec(E2M1, "group", 16), NVFP4, Shard(80)),
    "nvfp4a16-cut-group": Case("cpu_decode", WeightSpec(E2M1, "group", 16), None, Shard(144, 1, 2)),
    "e2m1": Case("cpu_decode", WeightSpec(E2M1, "group", 32), None, Shard(96, 1, 2)),
    "e4m3": Case(
        "cpu_decode", WeightSpec(E4M3, "channel"), ActivationSpec(E4M3, "tensor"), Shard(64)
    ),
}


def codes_of(patterns: Tensor, element) -> Tensor:
    if element == E4M3:
        return patterns.byte().view(torch.float8_e4m3fn).float()
    if element == E2M1:
        return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[patterns % 8] * (1 - patterns // 8 * 2)
    if isinstance(element, FloatFormat):
        steps = 1 << element.mantissa_bits
        exponent, fraction = patterns % (1 << element.bits - 1) // steps, patterns % steps / steps
        size = (fraction + (exponent > 0)) * 2.0 ** (exponent.clamp_min(1) - element.exponent_bias)
        return size * (1 - (patterns >> element.bits - 1) * 2)
    return patterns - element.signed * (patterns >> element.bits - 1 << element.bits)


def values(codes, scale, zero_point, group_size, shard) -> Tensor:
    size = group_size or shard.width
    group = torch.arange(shard.start, shard.stop) // size - shard.start // size
    return (codes if zero_point is None else codes - zero_point[:, group]) * scale[:, group]


class Layer:
    def __init__(self, kinds, case, dtype, rows=37, *, code=None, scale=None, zero_point=None):
        spec, shard, element = case.weight, case.shard, case.weight.element
        self.case, self.dtype = case, dtype
        patterns = torch.randint(1 << element.bits, (rows, shard.size))
        if code is not None:
            patterns[:] = codes_of(torch.arange(1 << element.bits), element).tolist().index(code)
        if element == E4M3:
            patterns[patterns % 128 == 127] = 0  # NaN
        bits = (patterns[..., None] >> torch.arange(element.bits) & 1).flatten(1)
        bits = pad(bits, (0, -bits.shape[1] % 8)).view(rows, -1, 8)
        packed = (bits << torch.arange(8)).sum(2).byte()

        shape = (1 if spec.granularity == "tensor" else rows, shard.group_count(spec.group_size))
        if scale is None:
            scale = torch.randn(shape) / element.max_value / 8
        if zero_point is None:
            zero_point = torch.empty(shape).uniform_(element.min_value, element.max_value)
            zero_point = zero_point if case.fractional else zero_point.round()
        scale, zero_point = (
            torch.as_tensor(part).to(dtype).expand(rows, shape[1]).contiguous()
            for part in (scale, zero_point)
        )
        zero_point = zero_point if spec.zero_point else None
        self.packed = PackedWeight(spec, packed, scale, zero_point, shard)
        codes = codes_of(patterns, element).to(dtype)
        self.weight = values(codes, scale, zero_point, spec.group_size, shard)
        self.kernels = [
            kernel(self.packed, case.input)
            for kernel in kinds
            if kernel.supports(self.packed, case.input)
        ]

    def input(self, x: Tensor) -> Tensor | Quantized:
        x, spec = x.to(self.dtype), self.case.input
        if spec is None:
            return x
        zero_point = x.new_tensor(100.5) if spec.zero_point else None
        return quantize(x, spec, x.new_tensor(3 / spec.element.max_value), zero_point)

    def random_input(self, tokens: int) -> Tensor | Quantized:
        return self.input(torch.randn(tokens, self.case.shard.size))

    def check(self, x: Tensor | Quantized, bias: Tensor | None = None) -> None:
        assert self.kernels, "no kernel supports this layer"
        floats = x
        if isinstance(x, Quantized):
            floats = values(x.codes, x.scale, x.zero_point, x.group_size, x.shard)
        expected = linear(floats, self.weight, bias)
        finite = floats.isfinite().all(1)
        scheme = Scheme(self.case.weight, self.case.input)
        for kernel in self.kernels:
            actual = kernel(x, bias)
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), kernel.name
            assert torch.equal(actual.isfinite(), expected.isfinite()), kernel.name
            if finite.any():
                bound = output_bound(floats[finite], self.weight, bias, scheme)
                distances = bound.compare(actual[finite], expected[finite])
                assert all(d.ok for d in distances.values()), (kernel.name, distances)
