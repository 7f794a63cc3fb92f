"""Records what goes into an attention back end, and what comes out.

Only causal attention is recorded, with or without a sliding window or ALiBi. Any other kind, such
as MLA, is checked as part of the segment around it. Quantizers in front of attention are recorded
for every kind.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import Attention

from ...lockstep.sites.attention import AttentionCall
from ...lockstep.sites.attention_softmax import SoftmaxCall
from ...vllm_compat.attention_hooks import Build
from ...vllm_utils.attention_tracing import TraceableAttention
from ...vllm_utils.observing import observe
from .base import RankRecorder, wrap_method

# The arguments of `Attention` that the comparison allows for, or that do not change its result.
_UNDERSTOOD = {
    *("num_heads", "head_size", "head_size_v", "num_kv_heads", "scale", "alibi_slopes"),
    *("per_layer_sliding_window", "attn_type", "cache_config", "quant_config", "prefix"),
    *("attn_backend", "use_mm_prefix"),
}


def keep_arguments(build: Build, layer: Any, arguments: Mapping[str, Any]) -> None:
    """vLLM passes the scale and the slopes on to the back end, which stores them as it likes."""
    build(layer, arguments)
    layer.brevitas_arguments = arguments
    # From vLLM 0.36 on, the layer's own flag is set in every model, also in one without images.
    model = get_current_vllm_config().model_config
    layer.brevitas_masks_images = layer.use_mm_prefix and bool(model and model.is_mm_prefix_lm)


def _quantizers(layer: Any) -> TraceableAttention | None:
    return next((x for x in layer.children() if isinstance(x, TraceableAttention)), None)


def _is_plain(layer: Any) -> bool:
    # vLLM's subclasses change the mask, as for chunked or cross-attention.
    if type(layer) is not Attention or layer.attn_type != "decoder" or layer.brevitas_masks_images:
        return False
    arguments: Any = layer.brevitas_arguments
    others = (value for key, value in arguments.items() if key not in _UNDERSTOOD)
    # A quantized cache rounds what it is given, unless quantizers in front have done so already.
    keeps_values = layer.kv_cache_torch_dtype == layer.dtype or _quantizers(layer) is not None
    return keeps_values and all(value is None or value is False for value in others)


def _watch(layer: Any, recorder: RankRecorder) -> None:
    """The back end is called inside a custom operator, so this works in a compiled model too."""
    inputs: list[tuple[Tensor, Tensor, Tensor]] = []
    scale, slopes = float(layer.brevitas_arguments["scale"]), None
    if (given := layer.brevitas_arguments.get("alibi_slopes")) is not None:
        slopes = tuple(map(float, given))

    def report(output: Tensor) -> None:
        settings = scale, layer.sliding_window, slopes, layer.kv_cache_torch_dtype != layer.dtype
        fields: tuple[Any, ...] = *inputs.pop(), output, *settings
        recorder.add(layer.layer_name, AttentionCall(*fields))

    def forward(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # A model that writes the KV cache itself passes no keys.
        if any(tensor is None for tensor in args[1:4]):
            return attend(*args, **kwargs)
        observe(inputs.append, args[1:4])
        result = attend(*args, **kwargs)
        observe(report, kwargs["output"])
        return result

    wrap_method(layer.impl, "forward", forward)


def _watch_softmax(layer: Any, name: str, recorder: RankRecorder) -> None:
    def forward(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        result = attend(*args, **kwargs)
        call = SoftmaxCall(kwargs["output"], (layer.impl.kernel.name,))
        observe(partial(recorder.add, name), call)
        return result

    wrap_method(layer.impl, "forward", forward)


def attach(recorder: RankRecorder) -> None:
    for module in recorder.model.modules():
        recorder.attention_layers += isinstance(module, Attention)
        if (quantizers := _quantizers(module)) is not None:
            quantizers.trace_operands(recorder.add)
        if quantizers is not None and quantizers.softmax_name:
            _watch_softmax(module, quantizers.softmax_name, recorder)
        elif _is_plain(module):
            _watch(module, recorder)
