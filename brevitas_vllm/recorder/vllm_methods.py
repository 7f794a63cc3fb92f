"""What is particular to the layers that one of vLLM's own quantization methods serves."""

from typing import Any

from ..refusals import REFUSALS
from ..vllm_compat.contracts.engines import INPUT_QUANT_KEY, UNQUANTIZED_INPUT


def keep_input_unquantized(layer: Any) -> None:
    """The op before a layer may quantize for it, and would then leave no input to record."""
    if getattr(layer, INPUT_QUANT_KEY.name, None) is not None:
        setattr(layer, UNQUANTIZED_INPUT.name, True)


def check_attention(layer: Any) -> None:
    if layer.query_quant is not None and layer.impl.supports_quant_query_input:
        backend = layer.attn_backend.get_name()
        raise REFUSALS["fp8-attention"].error(layer.layer_name, backend=backend)


def kernel_of(module: Any) -> str | None:
    """The class that computes a quantized linear layer or quantized experts."""
    method = getattr(module, "quant_method", None)
    if method is None or type(method).__name__.startswith("Unquantized"):
        return None
    if kernel := getattr(method, "moe_kernel", None):
        return type(kernel.fused_experts).__name__
    # Each method has its own name for the attribute.
    owners = filter(None, (getattr(module, "scheme", None), method))
    kinds = (type(value) for owner in owners for value in vars(owner).values())
    kernels = (kind for kind in kinds if any("LinearKernel" in x.__name__ for x in kind.__mro__))
    return next(kernels, type(method)).__name__
