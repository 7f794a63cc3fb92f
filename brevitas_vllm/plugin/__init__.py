"""The vLLM plugin. Importing this package imports no vLLM; its modules do."""

from functools import cache


@cache
def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from ..checkpoint.schema import METHOD
    from ..vllm_utils.versions import installed, too_old
    from .config import BrevitasConfig

    register_quantization_config(METHOD)(BrevitasConfig)
    # An older vLLM still serves other models, and the config tells whoever brings one of ours.
    if not too_old(installed("vllm") or "0"):
        from .model_loader import guard_default_loader

        guard_default_loader()
