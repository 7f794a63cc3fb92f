"""Whether other quantization methods can be tested with what is installed."""

from functools import partial

import pytest

from brevitas_vllm.engines.job import Platform
from brevitas_vllm.methods import OLDEST_LIBRARY, has_library
from brevitas_vllm.vllm_compat.contracts.reference_methods import METHODS_RELEASES
from brevitas_vllm.vllm_compat.versions import is_among


def skip_without_methods(platform: Platform, *, allow_module_level: bool = False) -> None:
    skip = partial(pytest.skip, allow_module_level=allow_module_level)
    if not has_library():
        skip(f"the reference needs compressed-tensors {OLDEST_LIBRARY} or later")
    if platform.name == "ReferencePlatform" and not is_among(METHODS_RELEASES):
        skip(f"the reference platform has these methods only with vLLM {METHODS_RELEASES}")
