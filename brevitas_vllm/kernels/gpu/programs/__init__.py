"""The Triton programs. Importing this imports Triton."""

from .attention import attention
from .decode import decode_matmul
from .experts import combine, route, silu_and_mul
from .hadamard import hadamard
from .quantize import quantize, summarize
from .scaled import scaled_matmul

__all__ = [
    "attention",
    "combine",
    "decode_matmul",
    "hadamard",
    "quantize",
    "route",
    "scaled_matmul",
    "silu_and_mul",
    "summarize",
]
