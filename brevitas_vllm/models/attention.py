"""Finds a transformers model's attention modules, where Brevitas inserts its quantizers."""

import inspect
from typing import Any

from torch import nn
from transformers import AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ..refusals import REFUSALS
from .names import in_tower

# The attention implementation that Brevitas' `eager` way of inserting quantizers sets.
EAGER = "quant_sdpa"
# The attributes of an attention module that Brevitas' attention would ignore, or vLLM's fold away.
_VARIANTS = {"attn_logit_softcapping": "soft-capping", "sinks": "sinks", "kv_b_proj": "MLA"}


def attention_modules(model: nn.Module) -> dict[str, Any]:
    """The decoder's modules that attend through transformers' attention interface, by path."""

    def attends(module: nn.Module) -> bool:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names

    return {path: x for path, x in model.named_modules() if attends(x) and not in_tower(f"{path}.")}


def check_attention(model: nn.Module) -> None:
    """Refuses a model whose attention cannot be served with quantizers."""
    if not (modules := attention_modules(model)):
        raise REFUSALS["attention-not-called"].error(type(model).__name__)
    for path, module in modules.items():
        for name, what in _VARIANTS.items():
            if getattr(module, name, None) is not None:
                raise REFUSALS["attention-variant"].error(path, what=what)
        if getattr(module, "is_kv_shared_layer", False):
            raise REFUSALS["attention-variant"].error(path, what="a shared KV cache")


def give_eager_attention_its_mask() -> None:
    """Brevitas registers no mask, so transformers would drop sliding windows and padding."""
    AttentionMaskInterface.register(EAGER, sdpa_mask)


def eager_attention_has_its_mask() -> bool:
    return EAGER in AttentionMaskInterface()
