"""The vLLM plugin: the `brevitas` quantization method. Start at `config.BrevitasConfig`.

Importing this package imports no vLLM, but its modules do.
"""

from functools import cache


@cache
def register() -> None:
    """The entry point that vLLM calls in each of its processes, whatever model they serve."""
    from ..checkpoint.schema import METHOD
    from ..vllm_compat import Feature, warn_of_loss
    from .model_config import wrap_model_config

    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from .config import BrevitasConfig
    except ImportError as error:  # An error here would keep every other model from starting too.
        warn_of_loss(Feature.SERVING, str(error))
        return
    register_quantization_config(METHOD)(BrevitasConfig)
    wrap_model_config()
