"""Records what vLLM's LoRA layers make of a quantized layer's output, and loads adapters."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA

from ..errors import RefusedError
from ..vllm_compat.contracts.lora import WEIGHTS_FOR_LAYER
from .base import RankRecorder, wrap_method
from .tap import Tap


def without_lora(module: nn.Module) -> Any:
    """A LoRA layer answers for the attributes of the layer that it wraps, but is not that layer."""
    return module.base_layer if isinstance(module, BaseLayerWithLoRA) else module


def linear_wrappers(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """vLLM's LoRA layers, by the linear layer that each wraps."""
    return {m.base_layer: m for m in model.modules() if isinstance(m, BaseLinearLayerWithLoRA)}


def watch_adapters(recorder: RankRecorder, wrapper: Any, names: Sequence[str]) -> None:
    """`names` are the checkpoint's layers in the wrapped one, whose calls are recorded first."""

    def report(_: Tensor, output: Tensor) -> None:
        for name in filter(recorder.step.calls.__contains__, names):
            call = recorder.step.calls[name]
            recorder.add_adapters(name, call.columns_of(output.flatten(0, -2)))

    def apply(compute: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tap(x, compute(x, *args, **kwargs))

    tap = Tap(report)
    wrap_method(wrapper, "apply", apply)


def load_adapter(worker: Any, request: Any) -> str | list[str]:
    """Why vLLM rejects the adapter, or else those of its modules that no layer here takes."""
    try:
        worker.add_lora(request)
    except RefusedError:
        raise
    except (ValueError, RuntimeError, AssertionError) as error:
        return f"{type(error).__name__}: {error}"
    manager = worker.get_model().lora_manager
    adapter = manager.get_adapter(request.lora_int_id)
    taken = {id(WEIGHTS_FOR_LAYER.get(manager)(adapter, name)) for name in manager.modules}
    return [name for name, weights in adapter.loras.items() if id(weights) not in taken]
