"""Wraps two steps of vLLM's `ModelConfig`, which come before it asks any quantization method.

A model that is not from Brevitas passes straight through both.
"""

from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from vllm.config import ModelConfig, model

from ..checkpoint.dtypes import DTYPES, check_device_has
from ..checkpoint.files import QUANTIZERS, unconverted
from ..checkpoint.hub import model_file
from ..checkpoint.schema import METHOD


def _evaluated_dtype(hf_config: Any) -> Any:
    """None for a manifest that is not sound, since `parse_manifest` refuses that later."""
    manifest = getattr(hf_config, "quantization_config", None)
    is_ours = isinstance(manifest, dict) and manifest.get("quant_method") == METHOD
    return DTYPES.get(str(manifest.get("dtype"))) if manifest and is_ours else None


def serve_evaluated_dtype() -> None:
    """With `auto`, vLLM would take 16 bits for float32, and another dtype for one that it lacks."""
    unwrapped = model._get_and_verify_dtype

    @wraps(unwrapped)
    def choose(model_id: str, config: Any, dtype: Any, **more: Any) -> Any:
        if str(dtype).lower() == "auto" and (evaluated := _evaluated_dtype(config)):
            from vllm.platforms import current_platform

            check_device_has(model_id, evaluated, current_platform.supported_dtypes)
            dtype = evaluated
        return unwrapped(model_id, config, dtype, **more)

    model._get_and_verify_dtype = choose


def _is_brevitas_export(config: ModelConfig) -> bool:
    # Brevitas always exports float32, so no other model costs a request to its hub.
    if Path(config.model).is_dir() or config.hf_config.dtype == torch.float32:
        with suppress(OSError, ValueError):
            return model_file(config.model, QUANTIZERS, config.revision) is not None
    return False


def refuse_unconverted_exports() -> None:
    """The config of Brevitas' own export names no method, so vLLM would serve its float weights."""
    unwrapped = ModelConfig._verify_quantization

    @wraps(unwrapped)
    def verify_quantization(self: ModelConfig) -> None:
        unwrapped(self)
        # A user who names a method, such as Brevitas' own, has not left it to chance.
        if self.quantization is None and _is_brevitas_export(self):
            raise unconverted(self.model)

    ModelConfig._verify_quantization = verify_quantization  # type: ignore[method-assign]
