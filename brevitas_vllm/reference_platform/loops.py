"""Gives vLLM's float linear layers and RMS norms to our compiled loops, where those are faster."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm import ir

from ..kernels.cpu import floats
from ..numerics.invariance import wants_invariance
from ..vllm_compat.contracts.reference_platform import FLOAT_MATMUL

_PROVIDER = "brevitas_loop"


# vLLM requires the signatures of its own ops for these four, with their names and defaults.
def _can_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    is_eager = not torch.compiler.is_compiling()
    return is_eager and variance_size is None and floats.can_normalize(x, weight)


def _can_add_and_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    is_alike = (x_residual.shape, x_residual.dtype) == (x.shape, x.dtype)
    return _can_norm(x, weight, epsilon, variance_size) and is_alike


def _norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    assert weight is not None
    return floats.rms_norm(x, None, weight, epsilon)[0]


def _add_and_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    assert weight is not None
    return floats.rms_norm(x, x_residual, weight, epsilon)


@cache
def _register_norms() -> None:
    ir.ops.rms_norm.register_impl(_PROVIDER, supports_args=_can_norm)(_norm)
    fused = ir.ops.fused_add_rms_norm
    fused.register_impl(_PROVIDER, supports_args=_can_add_and_norm)(_add_and_norm)


def install_loops() -> None:
    """Each new worker of vLLM's sets the priorities of its ops, so this must come after that."""
    linear = floats.choose_float_linear()

    def multiply(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, weight, bias)

    FLOAT_MATMUL.set(multiply)
    _register_norms()
    # The loop takes only small batches, so a token's bits would depend on its batch.
    if not wants_invariance():
        for op in ir.ops.rms_norm, ir.ops.fused_add_rms_norm:
            op.set_default([_PROVIDER, *op.get_priority()])
