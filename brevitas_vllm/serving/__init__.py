"""The vLLM plugin. Importing this package imports no vLLM; its modules do."""

from functools import cache


@cache
def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from ..format.schema import METHOD
    from .completeness import guard_default_loader
    from .config import BrevitasConfig

    register_quantization_config(METHOD)(BrevitasConfig)
    guard_default_loader()
