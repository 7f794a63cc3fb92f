"""What is timed, and how fast it should be."""

from dataclasses import dataclass, field, replace

import torch

from brevitas_vllm.kernels.byte_codes import E4M3
from brevitas_vllm.numerics.sharding import Shard
from brevitas_vllm.numerics.specs import (
    ActivationSpec,
    FloatFormat,
    IntFormat,
    Rotation,
    ScaleRule,
    Scheme,
    WeightSpec,
    packed_width,
)
from brevitas_vllm.numerics.tensors import PackedWeight

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
DTYPE = torch.bfloat16
_E2M1, _GUARD = FloatFormat(2, 1, 1, 6.0), torch.finfo(torch.float32).tiny
_MX_RULE = ScaleRule("absmax", 4.0, 1e-4, "floor", minimum_first=True)
# The presets of the same names.
SCHEMES = {
    "w8a8": Scheme(
        WeightSpec(IntFormat(8), "channel"),
        ActivationSpec(IntFormat(8), "token", dynamic=ScaleRule("absmax", 128.0, 1e-4)),
    ),
    "fp8": Scheme(
        WeightSpec(E4M3, "channel"),
        ActivationSpec(E4M3, "token", dynamic=ScaleRule("absmax", 448.0, 1e-4), log2_guard=_GUARD),
    ),
    "w4a16": Scheme(WeightSpec(IntFormat(4, signed=False), "group", 128, zero_point=True)),
    "mxfp4": Scheme(
        WeightSpec(_E2M1, "group", 32),
        ActivationSpec(_E2M1, "group", 32, _MX_RULE, log2_guard=_GUARD),
    ),
}
# The other presets are only in the table of kernels.
FORMATS = SCHEMES | {
    "w8a16": Scheme(WeightSpec(IntFormat(8), "channel")),
    "mxfp8": Scheme(
        WeightSpec(E4M3, "group", 32),
        ActivationSpec(E4M3, "group", 32, replace(_MX_RULE, divisor=256.0), log2_guard=_GUARD),
    ),
}
# Llama 8B's layers, as outputs and inputs.
SHAPES = {"o": (4096, 4096), "qkv": (6144, 4096), "up": (14336, 4096), "down": (4096, 14336)}
# Every kernel that is on offer is timed on this shape.
TABLE_SHAPE = "o"
# SmolLM2-135M's layers, where a call costs as much as its arithmetic. They are timed at one token.
SMALL_SHAPES = {
    "small_qkv": (960, 576),
    "small_o": (576, 576),
    "small_gate_up": (3072, 576),
    "small_down": (576, 1536),
}
TOKENS = (1, 16, 256) if DEVICE.type == "cpu" else (1, 16, 2048)
# The target speedup over the float layer, for each of `TOKENS`. GPU targets are for an H100.
TARGETS = {
    "cpu": {
        "w8a8": (2.5, 1.5, 1.5),
        "fp8": (1.5, 1, 0.9),
        "w4a16": (3, 1, 1),
        "mxfp4": (1.5, 1, 0.9),
    },
    "cuda": {
        "w8a8": (1.5, 1.5, 1.5),
        "fp8": (1.5, 1.5, 1.5),
        "w4a16": (2.5, 2.5, 0.85),
        "mxfp4": (2, 2, 0.8),
    },
}["cpu" if DEVICE.type == "cpu" else "cuda"]
REQUESTS = 1, 16
# The kinds of case that time llama.cpp begin with this.
LLAMA_CPP = "llama_cpp"
# For one request on one thread in SmolLM2's shape, the target over llama.cpp's fastest format.
PEER_TARGETS = {("decode", "w8a8"): 0.8, ("decode", "w4a16"): 1}
PEER_TARGETS |= {("prefill", scheme): 1 for scheme in ("w8a8", "w4a16")}
# A one-token case also meets its target if it reaches this share of the memory bandwidth.
ENOUGH_BANDWIDTH = 0.8


@dataclass(frozen=True)
class Quantizer:
    spec: ActivationSpec
    # Brevitas builds the same quantizer from this preset, with the `changes`.
    preset: str
    with_values: bool  # whether what follows it needs the values as well as the codes
    changes: dict[str, str] = field(default_factory=dict)
    columns: int = 4096
    rows_per_token: int = 1


_STATIC = {"input_scale_type": "static", "input_quant_granularity": "per_tensor"}
QUANTIZERS = {
    "w8a8": Quantizer(SCHEMES["w8a8"].input, "w8a8", False),
    "fp8": Quantizer(SCHEMES["fp8"].input, "fp8", DEVICE.type == "cpu"),
    "mxfp4": Quantizer(SCHEMES["mxfp4"].input, "mxfp4", True),
    # The keys of Llama 8B under the preset `fp8-kv`.
    "fp8_keys": Quantizer(
        ActivationSpec(E4M3, "tensor", log2_guard=_GUARD), "fp8", True, _STATIC, 128, 8
    ),
}
# Each rotation with the columns of its input, which are Llama 8B's.
ROTATIONS = {
    "by_32": (Rotation(32), 4096),
    "by_4096": (Rotation(4096), 4096),
    "by_14336": (Rotation(14336, 28), 14336),
}
# Llama 8B's query heads, KV heads and head size.
ATTENTION_HEADS = 32, 8, 128
# For each request, its new tokens and its length.
ATTENTION_BATCHES = {
    "decode_1": [(1, 1024)],
    "decode_16": [(1, 1024)] * 16,
    "prefill": [(TOKENS[-1], TOKENS[-1])],
}
EXPERT_SCHEMES = SCHEMES | {"mxfp4_rotated": replace(SCHEMES["mxfp4"], transforms=(Rotation(32),))}
# The experts, how many of them a token gets, and their outer and inner width. The models are
# granite-3.1-1b-a400m and Qwen3-30B-A3B.
EXPERT_SHAPES = {"granite": (32, 8, 1024, 512)}
EXPERT_SHAPES |= {} if DEVICE.type == "cpu" else {"qwen3": (128, 8, 2048, 768)}


def random_weight(spec: WeightSpec, rows: int, columns: int) -> PackedWeight:
    shard, element = Shard(columns), spec.element
    words = packed_width(columns, element.bits) // 8
    packed = torch.empty(rows, words, dtype=torch.int64, device=DEVICE).random_(-(1 << 63), None)
    packed = packed.view(torch.uint8)
    if element == E4M3:
        packed &= 0xFE  # leaves out NaN
    noise = torch.rand(2, rows, shard.group_count(spec.group_size), device=DEVICE)
    scale = (1 + noise[0]) / element.max_value / columns**0.5
    if spec.group_size and element.kind == "float":
        scale = scale.log2().floor().exp2()
    zero_point = (element.max_value / 2 + 2 * noise[1] - 1).round().to(DTYPE)
    return PackedWeight(
        spec, packed, scale.to(DTYPE), zero_point if spec.zero_point else None, shard
    )
