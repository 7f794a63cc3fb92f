"""Records what goes into an attention back end, and what comes out.

That is any decoder's attention, and MLA. Quantizers in front of attention are recorded too.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention

from ..lockstep.sites.attention import AttentionCall
from ..lockstep.sites.attention_softmax import SoftmaxCall
from ..vllm_compat import Feature, require
from ..vllm_compat.attention_hooks import Build
from ..vllm_utils.attention_tracing import TraceableAttention
from ..vllm_utils.observing import observe
from .base import RankRecorder, wrap_method

# The arguments of `Attention` that a failure's file has, or that do not change its result.
_IN_A_FILE = {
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
    """Whether `replay` can build it. vLLM's subclasses change the mask, as for chunks."""
    others = (value for key, value in layer.brevitas_arguments.items() if key not in _IN_A_FILE)
    has_others = any(value is not None and value is not False for value in others)
    has_own_mask = type(layer) is not Attention or layer.brevitas_masks_images
    return layer.kv_cache_torch_dtype == layer.dtype and not (has_others or has_own_mask)


def _add(recorder: RankRecorder, name: str, call: AttentionCall) -> None:
    if recorder.is_first_call(name):
        recorder.add(name, call)


def _watch(layer: Any, recorder: RankRecorder) -> None:
    """The back end is called inside a custom operator, so this works in a compiled model too."""
    arguments, inputs = layer.brevitas_arguments, list[tuple[Any, ...]]()
    slopes = None if (given := arguments.get("alibi_slopes")) is None else tuple(map(float, given))
    settings = float(arguments["scale"]), layer.sliding_window, slopes
    is_plain = _is_plain(layer)

    def report(output: Tensor) -> None:
        query, key, value = inputs.pop()
        call = AttentionCall(query, key, value, output, *settings, is_plain and key is not None)
        _add(recorder, layer.layer_name, call)

    def forward(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # The back end ignores the keys of a layer that shares another's cache.
        is_shared = arguments.get("kv_sharing_target_layer_name")
        observe(inputs.append, (args[1], None, None) if is_shared else args[1:4])
        result = attend(*args, **kwargs)
        observe(report, kwargs["output"])
        return result

    wrap_method(layer.impl, "forward", forward)


def _watch_mla(layer: Any, recorder: RankRecorder) -> None:
    inputs: list[tuple[Tensor, Tensor]] = []

    def report(output: Tensor) -> None:
        query, key = inputs.pop()
        heads = output.view(*query.shape[:2], -1)
        _add(recorder, layer.layer_name, AttentionCall(query, key, None, heads, float(layer.scale)))

    def forward(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # A fused kernel has then rotated the queries into another tensor.
        if kwargs.get("mqa_q_prepared") is not None or "output" not in kwargs:
            return attend(*args, **kwargs)
        observe(inputs.append, (args[0], args[2]))
        result = attend(*args, **kwargs)
        observe(report, kwargs["output"])
        return result

    wrap_method(layer, "forward_impl", forward)


def _watch_softmax(layer: Any, name: str, recorder: RankRecorder) -> None:
    def forward(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        result = attend(*args, **kwargs)
        call = SoftmaxCall(kwargs["output"], (layer.impl.kernel.name,))
        observe(partial(recorder.add, name), call)
        return result

    wrap_method(layer.impl, "forward", forward)


def attach(recorder: RankRecorder) -> None:
    for module in recorder.model.modules():
        recorder.recording.attention_layers += isinstance(module, Attention)
        if (quantizers := _quantizers(module)) is not None:
            quantizers.trace_operands(recorder.add)
        if quantizers is not None and quantizers.softmax_name:
            _watch_softmax(module, quantizers.softmax_name, recorder)
        elif isinstance(module, Attention) and module.attn_type == "decoder":
            _watch(module, recorder)
        elif isinstance(module, MLAAttention):
            require(Feature.RECORDING_MLA)
            _watch_mla(module, recorder)
