"""The matmul of the head, and of every other linear layer that is not quantized."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..kernels.cpu.floats import float_linear
from ..numerics.invariance import wants_invariance
from ..vllm_compat.contracts.reference_platform import FLOAT_MATMUL


def _multiply(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The compiler cannot follow a loop's addresses, and `BatchInvariantMode` needs torch's call.
    if torch.compiler.is_compiling() or wants_invariance():
        return linear(x, weight, bias)
    return float_linear(x, weight, bias)


@cache
def install() -> None:
    FLOAT_MATMUL.set(_multiply)
