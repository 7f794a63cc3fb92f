"""Holds a fused quantizer to our arithmetic in torch, which the properties hold to Brevitas."""

from dataclasses import replace

import torch

from brevitas_vllm.numerics.activations import quantize
from brevitas_vllm.numerics.probes import probe_rows
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import ActivationSpec, FloatFormat, IntFormat, ScaleRule
from brevitas_vllm.numerics.tensors import count_differences, mismatches

from .kernel_layers import A8, E4M3, MXFP4, STATIC, UA8

FP8 = ActivationSpec(E4M3, "token", dynamic=ScaleRule("absmax", 448.0, 1e-4), log2_guard=1e-38)
SIGNED = ScaleRule("signed_absmax", 8.0, 1e-4)
SPECS = {
    "int8": (A8, Shard(3000)),
    "int8-second-rank": (A8, Shard(384, 1, 2)),
    "int8-per-tensor": (replace(A8, granularity="tensor"), Shard(70)),
    "fp8": (FP8, Shard(192)),
    "mxfp4": (MXFP4, Shard(4000)),
    "mxfp4-cut-group": (MXFP4, Shard(240, 1, 3)),
    "mxfp4-last-rank": (MXFP4, Shard(128, 1, 2)),
    "odd-groups": (replace(A8, granularity="group", group_size=50), Shard(192)),
    "zero-points": (UA8, Shard(192)),
    "grouped-zero-points": (replace(UA8, granularity="group", group_size=32), Shard(100, 1, 2)),
    "signed-dpu": (ActivationSpec(IntFormat(4), "token", None, SIGNED, rounding="dpu"), Shard(64)),
    "static": (STATIC, Shard(192)),
    "static-zero-point": (replace(UA8, granularity="tensor", dynamic=None), Shard(192)),
    "static-e2m5": (ActivationSpec(FloatFormat(2, 5, 1, 7.875), "tensor"), Shard(192)),
}


def check_quantizer(kind, name, dtype):
    spec, shard = SPECS[name]
    every_value = torch.arange(1 << 16).short().view(dtype)
    some = every_value[torch.randint(1 << 16, (4, shard.size))]
    x = torch.cat([probe_rows(shard.size, dtype).to(some.device), some.nan_to_num(), some[:1]])
    if not spec.dynamic:
        x, shard = every_value.view(8, -1), Shard(1 << 13)
    static = x.new_tensor(0.037), x.new_tensor(100.5) if spec.zero_point else None
    static = (None, None) if spec.dynamic else static

    def gather(mine):
        return torch.cat([mine * (rank + 1) / 2 for rank in range(shard.ranks)], dim=1)

    quantizer = kind(spec, shard, gather)
    for rows in (x, x[:1], x[:0], x[:12].T.contiguous().T):
        expected = quantize(rows, spec, *static, shard=shard, gather=gather)
        for quantizer.with_values in (True, False):
            actual = quantizer(rows, *static)
            if actual.codes.dtype == torch.int8:  # no integer stands for NaN
                expected = replace(expected, codes=expected.codes.nan_to_num(0))
            assert not any(count_differences(actual.widened(), expected).values())
            assert not mismatches(actual.dequantize(), expected.dequantize())
