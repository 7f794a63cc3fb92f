"""Wraps two steps of vLLM's `ModelConfig`, which come before it asks any quantization method.

A model that is not from Brevitas passes straight through both.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.dtypes import DTYPES, check_device_has
from ..checkpoint.files import QUANTIZERS, unconverted
from ..checkpoint.hub import model_file
from ..checkpoint.schema import METHOD
from ..vllm_compat import Feature, is_available
from ..vllm_compat.contracts.serving import RESOLVE_DTYPE, VERIFY_QUANTIZATION


def _evaluated_dtype(hf_config: Any) -> Any:
    """None for a manifest that is not sound, since `parse_manifest` refuses that later."""
    manifest = getattr(hf_config, "quantization_config", None)
    is_ours = isinstance(manifest, dict) and manifest.get("quant_method") == METHOD
    return DTYPES.get(str(manifest.get("dtype"))) if manifest and is_ours else None


def _resolve_dtype(resolve: Any, model_id: str, config: Any, dtype: Any, **more: Any) -> Any:
    """With `auto`, vLLM would take 16 bits for float32, and another dtype for one that it lacks."""
    if str(dtype).lower() == "auto" and (evaluated := _evaluated_dtype(config)):
        from vllm.platforms import current_platform

        check_device_has(model_id, evaluated, current_platform.supported_dtypes)
        dtype = evaluated
    return resolve(model_id, config, dtype, **more)


def _is_brevitas_export(config: Any) -> bool:
    # Brevitas always exports float32, so no other model costs a request to its hub.
    if Path(config.model).is_dir() or config.hf_config.dtype == torch.float32:
        with suppress(OSError, ValueError):
            return model_file(config.model, QUANTIZERS, config.revision) is not None
    return False


def _verify_quantization(verify: Any, config: Any) -> None:
    """The config of Brevitas' own export names no method, so vLLM would serve its float weights."""
    verify(config)
    # A user who names a method, such as Brevitas' own, has not left it to chance.
    if config.quantization is None and _is_brevitas_export(config):
        raise unconverted(config.model)


def wrap_model_config() -> None:
    """On a vLLM that has changed either, every other model must still start."""
    if RESOLVE_DTYPE.holds():
        RESOLVE_DTYPE.wrap(_resolve_dtype)
    if is_available(Feature.EXPORT_CHECK):
        VERIFY_QUANTIZATION.wrap(_verify_quantization)
