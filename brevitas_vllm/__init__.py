"""Serve Brevitas-quantized models on vLLM: what Brevitas evaluated, or a refusal that says why.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import RefusedError

if TYPE_CHECKING:
    from .evaluation.evaluate import evaluate
    from .exporting.live.export import export
    from .kernels.base import Kernel
    from .models.preparation import prepare
    from .quantization.run import quantize
    from .verification.report import Report
    from .verification.verify import verify

__all__ = [
    "Kernel",
    "RefusedError",
    "Report",
    "evaluate",
    "export",
    "prepare",
    "quantize",
    "verify",
]

# These are imported on first use, because vLLM imports
# this package in every process, and serving needs no Brevitas.
_MODULES = {
    "Kernel": ".kernels.base",
    "evaluate": ".evaluation.evaluate",
    "export": ".exporting.live.export",
    "prepare": ".models.preparation",
    "quantize": ".quantization.run",
    "Report": ".verification.report",
    "verify": ".verification.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
