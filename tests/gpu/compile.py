"""Compiles what the kernels would launch, for a GPU that need not be here. Prints a line for each.

A process of its own, because Triton cannot both interpret and compile in one.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from brevitas_vllm.kernels.gpu import launch, programs
from brevitas_vllm.kernels.gpu.hadamard import TritonHadamard
from brevitas_vllm.kernels.gpu.matmul import TritonDecode, TritonScaled
from brevitas_vllm.kernels.gpu.quantizer import TritonQuantizer
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import Rotation

from ..fused_quantizers import QUANTIZER_CASES
from ..kernel_layers import CASES, Layer

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
TARGET = sys.argv[1]


def compile_instead(program, grid, arguments):
    function = getattr(programs, program)
    options = {key: value for key, value in arguments.items() if key not in function.arg_names}
    signature, constants, aligned = {}, {}, {}
    for at, parameter in enumerate(function.params):
        value = arguments[parameter.name]
        special = type(value) is int and not parameter.do_not_specialize
        constant = parameter.is_constexpr or (special and value == 1)
        signature[parameter.name] = "constexpr" if constant else mangle_type(value)
        if signature[parameter.name] == "constexpr":
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor) or (special and value % 16 == 0):
            aligned[at,] = [["tt.divisibility", 16]]
    source = ASTSource(function, signature, constants, aligned)
    compiled = triton.compile(source, TARGETS[TARGET], options)
    assembly = compiled.asm["amdgcn" if TARGET.startswith("gfx") else "ptx"]
    words = {word for line in assembly.splitlines() for word in line.split()[:2]}
    print(json.dumps([program, compiled.metadata.shared, sorted(words)]))


launch.launch = compile_instead
dtype = torch.bfloat16
for name, narrow, own_dtype in (
    ("int8", True, dtype),
    ("mxfp4", False, dtype),
    ("static-zero-point", False, torch.float16),
):
    quantizer = TritonQuantizer(QUANTIZER_CASES[name].spec, Shard(4096), None)
    quantizer.with_values = not narrow
    static = [None if quantizer.spec.dynamic else torch.ones((), dtype=own_dtype)] * 2
    quantizer(torch.ones(2, 4096, dtype=own_dtype), *static)

# Only sm_90 of the three multiplies OCP FP8.
products = [(TritonScaled, "w8a8", n, None) for n in (2, 32, 256)]
products += [(TritonScaled, "e4m3", 256, None)] * (TARGET == "sm_90")
products += [(TritonDecode, "w4a16-ragged", n, None) for n in (2, 32, 256)]
products += [(TritonDecode, name, 2, None) for name in ("e4m3", "mxfp4", "int7")]
products += [(TritonDecode, "w4a16-ragged", 8, torch.tensor([2, 8]))]
for kind, name, tokens, ends in products:
    layer = Layer((), replace(CASES[name], shard=Shard(1024)), dtype, 64)
    rest = (torch.ones(64, dtype=dtype),) if ends is None else (None, ends)
    kind(layer.packed, layer.case.input)(layer.random_input(tokens), *rest)

for spec in (Rotation(32), Rotation(14336, 28)):
    matrix = torch.ones(spec.order, spec.order, dtype=dtype)
    TritonHadamard(spec, matrix)(torch.ones(2, spec.size, dtype=dtype))
