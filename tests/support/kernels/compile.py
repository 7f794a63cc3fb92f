"""`python -m tests.support.kernels.compile TARGET [--full]`: compiles a layer's kernels.

The layer is 4096 x 4096, and the GPU need not be here. It prints a line of JSON for each binary.
It is a process of its own, because Triton cannot both interpret and compile in one.
"""

import json
import math
import sys
from dataclasses import replace

import torch
from triton.backends.compiler import GPUTarget

from brevitas_vllm.kernels.attention import AttentionShape, sample_batch
from brevitas_vllm.kernels.gpu import experts, launch, programs, tiles
from brevitas_vllm.kernels.gpu.attention import TritonAttention
from brevitas_vllm.kernels.gpu.decode import TritonDecode
from brevitas_vllm.kernels.gpu.hadamard import TritonHadamard
from brevitas_vllm.kernels.gpu.quantizer import TritonQuantizer
from brevitas_vllm.kernels.gpu.scaled import TritonScaled
from brevitas_vllm.kernels.synthetic import static_parameters
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import Rotation, packed_width
from brevitas_vllm.numerics.tensors import PackedWeight
from tests.support.kernels.assembly import compile_launch
from tests.support.kernels.fused_quantizers import QUANTIZER_CASES
from tests.support.kernels.layers import CASES, Layer
from tests.support.kernels.targets import FORMATS, GPUS, IN_CI, SIZE, TOKENS

DTYPE = torch.bfloat16
_TARGETS = {f"sm_{n}": GPUTarget("cuda", n, 32) for n in (80, 90, 100)}
_TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


def real_weight(case):
    """A binary depends on the weight's values only through the traits of these."""
    spec, shard = case.weight, case.shard
    packed = torch.zeros(SIZE, packed_width(shard.size, spec.element.bits), dtype=torch.uint8)
    ones = torch.ones(SIZE, shard.group_count(spec.group_size), dtype=DTYPE)
    # Minifloats in groups of 32 have the scales of MX, and in groups of 16 those of NVFP4.
    scale = ones * (
        {32: 1, 16: 0.75}.get(spec.group_size, 3) if spec.element.kind == "float" else 3
    )
    zero_point = ones / 2 if case.fractional else ones
    return PackedWeight(spec, packed, scale, zero_point if spec.zero_point else None, shard)


def matmuls(full):
    """Makes the launches for each name and number of tokens that it has yielded."""
    ids = experts.expert_map(range(8), 8, torch.device("cpu"))
    for name, case in FORMATS.items():
        counts = TOKENS if full else IN_CI.get(name, ())
        if not counts:
            continue
        weight, layer = real_weight(case), Layer((), case, DTYPE, 1)
        kind = TritonScaled if TritonScaled.supports(weight, case.input) else TritonDecode
        kernel = kind(weight, case.input)
        for tokens in counts:
            yield name, tokens
            routing = []
            if "experts" in name:
                routing = experts.route(torch.zeros(tokens, 2), ids, 8)[:1]
            kernel(layer.random_input(tokens), None, *routing)


def others():
    # Rows with a tail, and all rows in float32, have code of their own.
    for name, dtype in ("w4a16-ragged", DTYPE), ("e3m2", torch.float32):
        layer = Layer((TritonDecode,), CASES[name], dtype)
        layer.kernels[0](layer.random_input(1), None)
    for name, with_values, dtype in (
        ("int8-two-ranks", False, DTYPE),
        ("nvfp4", True, DTYPE),
        ("zero-points", False, torch.float16),
    ):
        case = QUANTIZER_CASES[name]
        shard = Shard(SIZE * case.ranks, 0, case.ranks)
        quantizer = TritonQuantizer(case.spec, shard, lambda own: own.repeat(1, 2))
        quantizer.with_values = with_values
        x = torch.ones(2, SIZE, dtype=dtype)
        quantizer(x, *static_parameters(case.spec, x))
    for spec in (Rotation(32), Rotation(14336, 28)):
        matrix = torch.ones(spec.order, spec.order, dtype=DTYPE)
        TritonHadamard(spec, matrix)(torch.ones(2, spec.size, dtype=DTYPE))
    for window, caches_codes in (None, True), (4096, False):
        shape = AttentionShape(32, 8, 128, window, DTYPE, torch.device("cpu"), caches_codes)
        query, batch = sample_batch(shape)
        TritonAttention(shape, torch.clone)(query, batch, torch.empty_like(query))
    x, ids = torch.ones(2, SIZE, dtype=DTYPE), torch.zeros(9, dtype=torch.int32)
    routing, _ = experts.route(torch.zeros(1, 2), ids, 8)
    experts.combine(experts.silu_and_mul(x), torch.ones(1, 2), routing)


def main(target, *options):
    label = {}

    def compile_instead(program, grid, arguments):
        if label and not program.endswith("matmul"):
            return
        binary = compile_launch(getattr(programs, program), arguments, _TARGETS[target])
        words = {word for line in binary.text.splitlines() for word in line.split()[:2]}
        tile = {key: arguments.get(key) for key in tiles.Tile.__annotations__}
        found = vars(replace(binary, text=sorted(words))) | label
        print(json.dumps(found | tile | {"program": program, "programs": math.prod(grid)}))

    launch.launch, launch.runs_on = compile_instead, lambda _: True
    for module in tiles, sys.modules[TritonScaled.__module__]:
        module.gpu_of = lambda _: GPUS[target]
    others()
    for label["format"], label["tokens"] in matmuls("--full" in options):
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
