"""The quantizers in front of one of vLLM's attention layers. They work on any back end.

No scale spans two heads or two tokens, so each rank quantizes its own heads and exchanges nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import LayerNameType

from ...checkpoint.dtypes import dtype_of
from ...checkpoint.schema import AttentionLayer, Layer, Operand
from ...kernels.base import values_of
from ...kernels.choice import choose_quantizer, choose_rotation
from ...numerics.activations import quantize
from ...numerics.attention import quantized_heads
from ...numerics.sharding import Shard
from ...numerics.specs import Rotation
from ...numerics.tensors import Quantized
from ...refusals import REFUSALS
from ...vllm_compat.layer_names import resolve_layer_name
from ...vllm_utils.attention_tracing import OperandCall
from ...vllm_utils.observing import observe
from ..in_place import copy_in_place

ReadExtras = Callable[[Layer], Mapping[str, Tensor]]


# Opaque to torch.compile, which would otherwise drop the roundings that decide the codes.
@torch.library.custom_op("brevitas_vllm::attention_operands", mutates_args=())
def opaque_operands(
    query: Tensor, key: Tensor, value: Tensor, name: LayerNameType
) -> tuple[Tensor, Tensor, Tensor]:
    layer = get_forward_context().no_compile_layers[resolve_layer_name(name)]
    query, key, value = layer.brevitas(query, key, value)
    return query, key, value


@opaque_operands.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, name: object) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


@dataclass(frozen=True)
class Placement:
    dtype: torch.dtype
    device: torch.device


class OperandQuantizer(nn.Module):
    """Quantizes [rows, head size], where a row is one head of one token."""

    input_scale: Tensor | None
    input_zero_point: Tensor | None
    transform_0: Tensor

    def __init__(self, layer: Layer, read: ReadExtras, placement: Placement) -> None:
        super().__init__()
        self.layer, self.spec, tensors = layer, layer.scheme.input, read(layer)
        for name in "input_scale", "input_zero_point", "transform_0":
            dtype, tensor = dtype_of(layer, name, placement.dtype), tensors.get(name)
            own = None if tensor is None else tensor.to(placement.device, dtype, copy=True)
            self.register_buffer(name, own, persistent=False)
        self.rotation, self.kernel, shard = None, None, Shard(layer.in_features)
        for spec in layer.scheme.transforms:
            assert isinstance(spec, Rotation)
            self.rotation = choose_rotation(spec, self.transform_0, layer.in_features)
        if self.spec:
            kind = choose_quantizer(self.spec, shard, placement.dtype, placement.device)
            self.kernel = kind(self.spec, shard, None)
            self.kernel.with_values = True

    def forward(self, x: Tensor) -> Quantized | Tensor:
        # A custom operator must not return its input.
        return self.kernel(x, self.input_scale, self.input_zero_point) if self.kernel else x.clone()

    def fake_quantize(self, x: Tensor) -> Tensor:
        """For a static quantizer, on a tensor of any shape."""
        assert self.spec
        quantized = quantize(x.flatten(0, -2), self.spec, self.input_scale, self.input_zero_point)
        return quantized.dequantize().view(x.shape)


class AttentionQuantizers(nn.Module):
    """The module `brevitas` of vLLM's `Attention`, which then attends with a scale of 1."""

    kept_on_reload = ("_tokens", "cached_as_codes", "sets_cache_scales")

    def __init__(
        self,
        layer: AttentionLayer,
        read: ReadExtras,
        placement: Placement,
        heads: int,
        scale: float,
    ) -> None:
        super().__init__()
        self.layer, self.placement, self._heads, self._scale = layer, placement, heads, scale
        self._read = read
        self.of: dict[Operand, OperandQuantizer] = {
            operand: OperandQuantizer(own, read, placement)
            for operand, own in layer.operands.items()
        }
        self._registered = nn.ModuleList(self.of.values())
        self.softmax_name = layer.operands["softmax"].name if "softmax" in self.of else None
        self.cached_as_codes = False
        # Whether one of vLLM's back ends has an FP8 cache with our scales, exact or not.
        self.sets_cache_scales = False

    def check_reload(self, read: ReadExtras) -> None:
        """A back end of vLLM's may take the scales as numbers, which a CUDA graph then keeps."""
        for operand in ("key", "value") if self.sets_cache_scales else ():
            own = self.of[operand]
            if own.input_scale != OperandQuantizer(own.layer, read, self.placement).input_scale:
                raise REFUSALS["reload-cache-scales"].error(own.layer.name)

    def reload(self, layer: nn.Module) -> None:
        """Implements `Reloadable`. vLLM then runs the layer's own step after loading again."""
        new = AttentionQuantizers(self.layer, self._read, self.placement, self._heads, self._scale)
        copy_in_place(self, new, self.layer.name)

    def _operand(self, operand: Operand, x: Tensor) -> Tensor:
        quantizer, rows = self.of[operand], x.reshape(-1, self.layer.head_size)
        rows = quantizer.rotation(rows) if quantizer.rotation else rows
        # Brevitas quantizes a query after scaling it.
        rows = rows * self._scale if operand == "query" else rows
        return values_of(quantizer(rows)).view(x.shape)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each has a row for each token. They come back fake-quantized."""
        self._tokens = len(query)
        return (
            self._operand("query", query),
            self._operand("key", key),
            self._operand("value", value),
        )

    def trace_operands(self, on_call: Callable[[str, OperandCall], None]) -> None:
        """Implements `TraceableAttention`, for lockstep."""

        def after_forward(
            quantizer: OperandQuantizer, args: tuple[Tensor], result: Quantized
        ) -> None:
            tokens, kernels = self._tokens, (quantizer.rotation, quantizer.kernel)
            names = tuple(kernel.name for kernel in kernels if kernel)
            is_cached = self.cached_as_codes and quantizer is not self.of["query"]

            def report(x: Tensor, own: Quantized) -> None:
                heads = x.view(tokens, -1), quantized_heads(own, tokens)
                on_call(quantizer.layer.name, OperandCall(*heads, self._heads, names, is_cached))

            observe(report, args[0], result)

        for quantizer in self.of.values():
            quantizer.register_forward_hook(after_forward)


def served_attention(model: nn.Module) -> list[str]:
    """The checkpoint's names for the attention layers that have got their quantizers."""
    names = [x.layer.name for x in model.modules() if isinstance(x, AttentionQuantizers)]
    for name in (name for name in names if names.count(name) > 1):
        raise REFUSALS["vllm-attention"].error(name, what="a second attention layer in its block")
    return names
