"""Records quantized linear layers: each class of vLLM's, the head, and each expert's three."""

from dataclasses import replace
from functools import partial
from typing import Any

from vllm.model_executor.layers.attention.mla_attention import MLAAttention

from ..models.names import in_tower
from ..numerics.samples import sample_rows
from ..vllm_utils.tracing import LinearCall
from .base import RankRecorder
from .embedding import is_embedding
from .lora import linear_wrappers, watch_adapters, without_lora
from .quantized import is_traceable, trace


def defers_bias(layer: Any) -> bool:
    return getattr(layer, "skip_bias_add", False) and layer.bias is not None


def absorbed_layers(model: Any) -> list[Any]:
    """The layers whose weight MLA folds into attention."""
    return [without_lora(m.kv_b_proj) for m in model.modules() if isinstance(m, MLAAttention)]


def call_once(layer: Any) -> None:
    """Some MLA back ends never call an absorbed layer on a short prompt, so call it ourselves."""
    x = sample_rows(layer.input_size, layer.params_dtype)
    layer(x.to(next(iter([*layer.buffers(), *layer.parameters()])).device))


def attach(recorder: RankRecorder) -> None:
    def on_call(facts: dict[str, Any], name: str, call: LinearCall) -> None:
        recorder.add_layer(name, replace(call, **facts))

    absorbed, wrappers = absorbed_layers(recorder.model), linear_wrappers(recorder.model)
    for module in recorder.model.modules():
        if is_traceable(module) and not is_embedding(module):
            facts = {"bias_deferred": defers_bias(module), "absorbed": module in absorbed}
            names = list(trace(recorder, module, partial(on_call, facts)))
            if module in absorbed:
                recorder.after_workload.append(partial(call_once, module))
            # The rows of an absorbed layer or a tower are not tokens, so no adapter is known.
            elif module in wrappers and not any(map(in_tower, names)):
                watch_adapters(recorder, wrappers[module], names)
