"""All that we rely on in vLLM, by feature. A name that is only imported needs no row.

The suite checks each contract, and finds the imported names in the source.
"""

from . import attention, engines, kernels, lora, reference_platform, running, serving  # noqa: F401
from .declaring import CONTRACTS

__all__ = ["CONTRACTS"]
