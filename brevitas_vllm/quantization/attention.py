"""Has Brevitas insert and calibrate the quantizers of attention."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from brevitas.graph.calibrate import calibration_mode
from brevitas.graph.quantize import functional_quantization_mode
from brevitas.nn import QuantScaledDotProductAttention, ScaledDotProductAttention
from brevitas_examples.common.generative.quantize import generate_quantizers
from brevitas_examples.llm.llm_quant.mha_layers import quant_sdpa_attention_forward
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ..models.attention import EAGER, attention_modules, check_attention
from ..utils.progress import progress_bar
from .presets import DEFAULTS

_QUANTIZERS = "q_scaled_quant", "k_transposed_quant", "v_quant", "attn_output_weights_quant"


def use_sdpa(model: Any) -> None:
    """Refuses a model whose attention could not be served, before any calibration."""
    check_attention(model)
    for module in attention_modules(model).values():
        module.config._attn_implementation = "sdpa"


def with_functional_quantizers(model: Any) -> AbstractContextManager[Any]:
    """What Brevitas has inserted in its `functional` way runs only inside this."""
    if not hasattr(model, str(scaled_dot_product_attention)):
        return nullcontext()
    modules = {scaled_dot_product_attention: ScaledDotProductAttention}
    mode: AbstractContextManager[Any] = functional_quantization_mode(model, modules)
    return mode


def quantized_sdpa(settings: Mapping[str, Any]) -> Any:
    """Brevitas' attention, given arguments for its `generate_quantizers`."""
    made = generate_quantizers(**{**DEFAULTS, **settings}, quant_attn_mode="sdpa")
    return QuantScaledDotProductAttention(**{name: made[name] for name in _QUANTIZERS})


def insert_eagerly(owner: Any, module: nn.Module) -> None:
    """What Brevitas' `eager` way does, but for a module that we choose."""
    AttentionInterface.register(EAGER, quant_sdpa_attention_forward)
    owner.attn, owner.config._attn_implementation = module, EAGER


@torch.no_grad()
def quantize_attention(
    model: Any, settings: Mapping[str, Any], samples: Sequence[list[int]], device: torch.device
) -> None:
    modules = nn.ModuleList()
    for owner in attention_modules(model).values():
        modules.append(quantized_sdpa(settings).to(device, model.dtype).eval())
        insert_eagerly(owner, modules[-1])
    with calibration_mode(modules):
        for ids in progress_bar(samples, "Calibrating attention", "sample"):
            model(input_ids=torch.tensor([ids], device=device), use_cache=False)
    modules.eval()
