"""Finds the quantized attention of a live model, in each way that Brevitas inserts it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from brevitas.nn import QuantScaledDotProductAttention
from torch.nn.functional import scaled_dot_product_attention

from ...checkpoint.schema import Operand
from ...models.attention import (
    EAGER,
    attention_modules,
    check_attention,
    eager_attention_has_its_mask,
)
from ...models.names import in_tower
from ...refusals import REFUSALS

# Brevitas' names for the quantizers.
QUANTIZERS: dict[Operand, str] = {
    "query": "q_scaled_quant",
    "key": "k_transposed_quant",
    "value": "v_quant",
    "softmax": "attn_output_weights_quant",
}
# In `functional` mode, the model has one module of this name, which all layers call.
FUNCTIONAL = str(scaled_dot_product_attention)


@dataclass(frozen=True)
class QuantAttention:
    module: Any  # Brevitas' attention
    path: str  # of the model's attention module, which calls it
    head_size: int
    is_shared: bool

    @property
    def quantizers(self) -> dict[Operand, Any]:
        """Those that are on."""
        found = {operand: getattr(self.module, name) for operand, name in QUANTIZERS.items()}
        return {operand: x for operand, x in found.items() if x.act_quant.is_quant_enabled}


def _is_quantized(module: Any) -> bool:
    return isinstance(module, QuantScaledDotProductAttention) and any(
        getattr(module, name).act_quant.is_quant_enabled
        for name in (*QUANTIZERS.values(), "softmax_input_quant")
    )


def _check(path: str, owner: Any, module: Any, is_shared: bool) -> None:
    config = owner.config
    if type(module) is not QuantScaledDotProductAttention:
        raise REFUSALS["unknown-quantizer"].error(path, detail=f"it is a {type(module).__name__}")
    if config._attn_implementation != ("sdpa" if is_shared else EAGER):
        raise REFUSALS["attention-not-called"].error(path)
    # It follows the mask, and so turns the minus infinity of a later token into a number.
    if module.softmax_input_quant.act_quant.is_quant_enabled:
        raise REFUSALS["later-tokens"].error(f"{path}.softmax_input_quant")
    for key in "sliding_window", "attention_chunk_size":
        if getattr(config, key, None) and not (is_shared or eager_attention_has_its_mask()):
            raise REFUSALS["attention-without-mask"].error(path, key=key)


def quant_attention(model: Any) -> Iterator[QuantAttention]:
    owners, shared = attention_modules(model), getattr(model, FUNCTIONAL, None)
    called = set()
    if any(map(_is_quantized, model.modules())):
        check_attention(model)
    for path, owner in owners.items():
        module = getattr(owner, "attn", shared)
        if _is_quantized(module):
            _check(path, owner, module, module is shared)
            called.add(module)
            size = getattr(owner, "head_dim", None) or owner.head_size
            yield QuantAttention(module, path, size, module is shared)
    for path, module in model.named_modules():
        if _is_quantized(module) and module not in called and not in_tower(path):
            raise REFUSALS["attention-not-called"].error(path)
