"""The CPU kernels' loops, which numba compiles for this machine. Importing this imports numba."""

from .decode import decode_loop, tile_loop
from .decode_attention import decode_attention_loop
from .experts import ExpertsArgs, combine_loop, experts_loop, route_loop
from .float_linear import float_linear_loop
from .matmul import matmul_loop
from .quantize import quantize_loop
from .rms_norm import rms_norm_loop
from .target import HAS_BFLOAT16_DOT, HAS_HALF_CONVERSION, INTEGER_DOT, LANES

__all__ = [
    "HAS_BFLOAT16_DOT",
    "HAS_HALF_CONVERSION",
    "INTEGER_DOT",
    "LANES",
    "ExpertsArgs",
    "combine_loop",
    "decode_attention_loop",
    "decode_loop",
    "experts_loop",
    "float_linear_loop",
    "matmul_loop",
    "quantize_loop",
    "rms_norm_loop",
    "route_loop",
    "tile_loop",
]
