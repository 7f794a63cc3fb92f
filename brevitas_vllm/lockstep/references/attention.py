"""The reference's quantized attention, with a placeholder in the place of each quantizer.

It is called through transformers' attention interface, and so gets the model's own mask.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...checkpoint.schema import AttentionLayer, Operand
from ...numerics.activations import quantize
from ...numerics.attention import attend, for_each_query_head, latest_keys
from ...numerics.tensors import Quantized
from ...numerics.transforms import transform
from ...refusals import REFUSALS
from .precise import outside_precise_mode

_IMPLEMENTATION = "brevitas_vllm"
# What a model may pass to its attention function, and Brevitas' would ignore.
_VARIANTS = {"softcap": "soft-capping", "s_aux": "sinks", "position_bias": "a position bias"}

# Quantizes [tokens, heads, head size]. The result has a row for each head of each token.
Quantize = Callable[[Operand, Tensor], Quantized]
# Takes the place of an operand's quantizer, on [batch, query heads, tokens, head size].
Replace = Callable[[Operand, Tensor], Tensor]
# Attends, given a replacement for the quantizers, and then query, key, value, mask and scale.
Attend = Callable[[Replace, Tensor, Tensor, Tensor, Tensor, float | None], Tensor]


@dataclass(frozen=True)
class AttentionRef:
    """One quantized attention layer of a reference."""

    layer: AttentionLayer
    path: str  # of the model's attention module
    quantizer: Callable[[torch.device], Quantize]
    attend: Attend  # It leaves the softmax in float.

    def quantize_softmax(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        own = self.quantizer(device)
        return lambda x: own("softmax", x.to(device)).dequantize().view(x.shape).to(x.device)


def stored_attention(
    layer: AttentionLayer, path: str, tensors: Mapping[Operand, Mapping[str, Tensor]]
) -> AttentionRef:
    """Our own arithmetic, on the checkpoint's tensors."""

    def quantize_on(device: torch.device, operand: Operand, x: Tensor) -> Quantized:
        spec, own = layer.operands[operand].scheme.input, tensors[operand]
        assert spec
        static = (own.get(f"input_{part}") for part in ("scale", "zero_point"))
        scale, zero_point = (None if each is None else each.to(device) for each in static)
        return quantize(x.flatten(0, -2), spec, scale, zero_point)

    @outside_precise_mode
    def rotated(operand: Operand, x: Tensor) -> Tensor:
        for spec in layer.operands[operand].scheme.transforms:
            x = transform(x.flatten(0, -2), spec, tensors[operand]["transform_0"]).view(x.shape)
        return x

    def attend_with(
        replace: Replace, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: Any
    ) -> Tensor:
        heads, scale = query.shape[1], 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        query = replace("query", rotated("query", query) * scale)
        key = replace("key", for_each_query_head(rotated("key", key), heads))
        value = replace("value", for_each_query_head(rotated("value", value), heads))
        return attend(query, key, value, mask, None)

    return AttentionRef(layer, path, lambda device: partial(quantize_on, device), attend_with)


def _attention_function(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    if not hasattr(module, "brevitas_attention"):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **arguments)
    ref, layer_output = module.brevitas_attention
    name, (batch, heads, tokens, _) = ref.layer.name, query.shape
    mask = attention_mask
    mask = latest_keys(torch.arange(tokens), tokens, tokens)[None, None] if mask is None else mask
    variants = [what for each, what in _VARIANTS.items() if arguments.get(each) is not None]
    if variants := variants + ["a position bias"] * mask.is_floating_point():
        raise REFUSALS["attention-variant"].error(name, what=variants[0])

    def replace(operand: Operand, x: Tensor) -> Tensor:
        rows = x.transpose(1, 2).reshape(batch * tokens, -1)
        output: Tensor = layer_output(ref.layer.operands[operand].name, rows)
        return output.view(batch, tokens, heads, -1).transpose(1, 2)

    output = ref.attend(replace, query, key, value, mask, arguments.get("scaling")).transpose(1, 2)
    if softmax := ref.layer.operands.get("softmax"):
        # A last bit can flip the softmax's codes, so the model goes on from the engine's output.
        # All that its site needs from here is how many keys the mask shows each query.
        counts = mask.sum(-1).expand(batch, 1, tokens).reshape(-1, 1)
        output = layer_output(softmax.name, counts).to(output.dtype).view(output.shape)
    return output.contiguous(), None


def install_placeholders(
    model: Any, refs: Mapping[str, AttentionRef], layer_output: Callable[[str, Tensor], Tensor]
) -> None:
    """`layer_output` is given the name of an operand's site, and [rows, heads * head size]."""
    AttentionInterface.register(_IMPLEMENTATION, _attention_function)
    AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    for ref in refs.values():
        module = model.get_submodule(ref.path)
        module.brevitas_attention = ref, layer_output
        module.config._attn_implementation = _IMPLEMENTATION
