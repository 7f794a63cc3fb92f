"""The vLLM plugin: the `brevitas` quantization method. Start at `config.BrevitasConfig`.

Importing this package imports no vLLM, but its modules do.
"""

from functools import cache


@cache
def register() -> None:
    """The entry point that vLLM calls in each of its processes, whatever model they serve."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from ..checkpoint.schema import METHOD
    from .config import BrevitasConfig
    from .model_config import wrap_model_config

    register_quantization_config(METHOD)(BrevitasConfig)
    wrap_model_config()
