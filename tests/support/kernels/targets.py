"""The GPUs and the formats whose binaries are held to the ceilings."""

from dataclasses import replace

import torch

from brevitas_vllm.kernels.gpu.tiles import Gpu
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import IntFormat, WeightSpec
from tests.support.kernels.layers import CASES, E4M3, INT4, U4, U4_32

GPUS = {
    "sm_80": Gpu("A100", "sm_80", 108, 163 << 10, None),
    "sm_90": Gpu("H100", "sm_90", 132, 227 << 10, torch.float8_e4m3fn),
    "sm_100": Gpu("B200", "sm_100", 148, 227 << 10, torch.float8_e4m3fn),
    "gfx942": Gpu("MI300X", "gfx942", 304, 64 << 10, torch.float8_e4m3fnuz),
}
SIZE, TOKENS = 4096, (1, 64, 2048)


def _case(name, weight=None, columns=SIZE):
    return replace(CASES[name], weight=weight or CASES[name].weight, shard=Shard(columns))


FORMATS = {
    "w4a16": _case("w4a16-ragged"),
    # Half of Llama 2's intermediate size is no multiple of any tile's columns.
    "w4a16, 5504 inputs": _case("w4a16-ragged", columns=5504),
    "w4a16, experts": _case("w4a16-ragged"),
    "int4, symmetric": _case("w4a16-signed", WeightSpec(INT4, "group", 128)),
    "int4, groups of 32": _case("w4a16-ragged", U4_32),
    "mxfp4": _case("mxfp4"),
    "nvfp4": _case("nvfp4"),
    "int4, fractional zero-points": _case("w4a16-fractional"),
    **{
        f"int{bits}": _case("w4a16-ragged", replace(U4, element=IntFormat(bits, False)))
        for bits in (2, 3, 5, 6, 7)
    },
    "w8a16": _case("w8a16"),
    "e3m2": _case("e3m2"),
    "mxfp8": _case("e2m1", WeightSpec(E4M3, "group", 32)),
    "w8a8": _case("w8a8"),
    "w8a8, zero-points": _case("w8a8-zero-points"),
    "w8a8, experts": _case("w8a8"),
    "fp8": _case("e4m3"),
}
IN_CI = {
    **dict.fromkeys(("w4a16", "mxfp4", "w8a8"), (1, 2048)),
    **dict.fromkeys(("w4a16, experts", "int4, fractional zero-points", "int3"), (1,)),
    "fp8": (2048,),
}
