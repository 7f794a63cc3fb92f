"""Which kinds of KV cache hold what Brevitas evaluated. This module imports no torch."""

from collections.abc import Collection

from .schema import AttentionLayer

# vLLM's names for a cache in e4m3.
FP8_NAMES = "fp8", "fp8_e4m3"


def unevaluated_cache(
    cache_dtype: str, model_dtype: str, attention: Collection[AttentionLayer]
) -> str | None:
    """What to tell a user whose `--kv-cache-dtype` changes the keys and values, if it does."""
    holds_codes = attention and all(layer.fits_fp8_cache for layer in attention)
    if cache_dtype in ("auto", model_dtype) or (holds_codes and cache_dtype in FP8_NAMES):
        return None
    return (
        f"Brevitas did not evaluate this model with a KV cache in {cache_dtype}, so its values "
        "will differ from Brevitas'. Leave --kv-cache-dtype out. For a smaller cache that Brevitas "
        "has evaluated, quantize with `--scheme fp8-kv`."
    )
