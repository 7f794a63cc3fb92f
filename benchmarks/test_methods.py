"""The kernels that vLLM and its platform have for other methods' formats, beside float."""

from functools import lru_cache, partial

import pytest

from .cases import SHAPES, TABLE_SHAPE, TOKENS
from .layers import checked_rows
from .peers import prepare_any_vllm

if not prepare_any_vllm():
    pytest.skip("vLLM is not installed", allow_module_level=True)

from brevitas_vllm_conformance.layer_harness import platform
from brevitas_vllm_conformance.method_support import skip_without_methods

skip_without_methods(platform(), allow_module_level=True)

from .methods import REGISTRIES, MethodLayer  # noqa: E402

pytestmark = pytest.mark.kernels
# The reference platform's kernels decode the whole weight in each call, whatever the batch.
_TOKENS = TOKENS[:1] if platform().name == "ReferencePlatform" else TOKENS
_CASES = [
    (scheme, TABLE_SHAPE, kernel, tokens)
    for scheme in REGISTRIES
    for kernel in MethodLayer(scheme, 256, 256).kernels()
    for tokens in _TOKENS
]


@lru_cache(1)
def _layer(scheme, shape):
    return MethodLayer(scheme, *SHAPES[shape])


@pytest.mark.parametrize(("scheme", "shape", "kernel", "tokens"), _CASES)
def test_method(kernel_row, scheme, shape, kernel, tokens):
    layer = _layer(scheme, shape)
    prepare = partial(layer.checked, kernel, checked_rows(shape))
    kernel_row(prepare, kernel=kernel, chosen=kernel == layer.chosen, must_work=False, ours=False)
