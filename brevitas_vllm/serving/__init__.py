"""The vLLM plugin. Importing this package imports no vLLM; its modules do."""

from functools import cache


@cache
def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from ..format.schema import METHOD
    from .config import BrevitasConfig
    from .guard import guard_default_loader

    register_quantization_config(METHOD)(BrevitasConfig)
    guard_default_loader()
