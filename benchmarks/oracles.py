"""Brevitas' own layers, against which the benchmarks check what they time."""

from typing import Any

import pytest

from brevitas_vllm.quantization.presets import DEFAULTS, FORMATS

from .cases import DEVICE, DTYPE


def brevitas_layer(preset: str, rows: int, columns: int, **changes: Any) -> Any:
    """It does not go through `quantize.apply`, since that imports transformers."""
    pytest.importorskip("brevitas")
    from brevitas.nn import QuantLinear
    from brevitas_examples.common.generative.quantize import generate_quantizers

    made = generate_quantizers(**DEFAULTS | FORMATS[preset] | changes)
    quantizers = {"weight_quant": made["weight_quant"], "input_quant": made["linear_input_quant"]}
    return QuantLinear(columns, rows, False, **quantizers, dtype=DTYPE).to(DEVICE, DTYPE).eval()
