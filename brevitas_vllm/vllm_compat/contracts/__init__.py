"""All that we rely on in vLLM, by feature. A name that is only imported needs no row.

The suite checks each contract, and finds the imported names in the source.
"""

from . import (  # noqa: F401
    attention,
    engines,
    kernels,
    lora,
    reference_methods,
    reference_platform,
    running,
    serving,
)
from .declaring import CONTRACTS

__all__ = ["CONTRACTS"]
