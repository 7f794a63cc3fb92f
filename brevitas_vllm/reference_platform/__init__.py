"""Runs the official vLLM wheel on a CPU, through vLLM's interface for vendors.

That wheel is a CUDA build without CPU operators. This platform has them in plain torch, but for a
few loops that would otherwise take most of a step.
"""

import os

DEFAULT_CACHE_BYTES = 1 << 30
VARIABLE = "BREVITAS_VLLM_PLATFORM"


def detect() -> str | None:
    """The entry point that vLLM asks for a platform. Off unless the user turns it on."""
    choice = os.environ.get(VARIABLE)
    if not choice:
        return None
    if choice != "reference":
        raise ValueError(f"{VARIABLE} is {choice!r}; set it to 'reference', or unset it.")
    return f"{__name__}.platform.ReferencePlatform"
