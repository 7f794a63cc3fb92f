"""Records the ops inside the segments: norms, rotary embeddings, activations and all-reduces.

This runs only after a failure, in an eager engine and for one step, to find the op that is wrong.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

from ...lockstep.ops import OpCall
from ...vllm_utils.observing import observe
from .base import RankRecorder, wrap_method

_ACTIVATION_MODULES = activation.__name__, nn.modules.activation.__name__
# The attributes of a module that `replay` needs to build it again.
_SETTINGS = "variance_epsilon", "eps", "approximate", "head_size", "rotary_dim", "is_neox_style"


def _kind(module: nn.Module) -> str | None:
    # A back end may put its own subclass in the place of each of vLLM's classes.
    classes = type(module).__mro__
    if isinstance(module, RotaryEmbeddingBase):
        return "rotary embedding"
    if any(each.__name__.endswith("Norm") for each in classes):
        return "norm"
    return "activation" if any(c.__module__ in _ACTIVATION_MODULES for c in classes) else None


def _settings(module: nn.Module) -> dict[str, Any]:
    # `replay` builds the class from here, since that of a model or a vendor may need more.
    owners = "vllm.model_executor.layers.", "torch."
    own = next(each for each in type(module).__mro__ if each.__module__.startswith(owners))
    found = {name: getattr(module, name) for name in _SETTINGS if hasattr(module, name)}
    return {"class": own.__name__, **found}


def _as_rows(*values: Any) -> tuple[Tensor, ...]:
    """Only tensors with rows are written to the recording's file."""
    return tuple(x[:, None] if x.ndim == 1 else x for x in values if isinstance(x, Tensor))


def attach(recorder: RankRecorder, step: int) -> None:
    def watch(owner: Any, method: str, kind: str, name: str, settings: dict[str, Any]) -> None:
        inputs: list[tuple[Tensor, ...]] = []

        def report(outputs: tuple[Tensor, ...]) -> None:
            call = OpCall(kind, name, settings, inputs.pop(), outputs)
            recorder.add(f"op {len(recorder.step.calls)}", call)

        def run(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if len(recorder.recordings[-1].steps) != step + 1:
                return compute(*args, **kwargs)
            # Many of these ops overwrite their inputs.
            observe(inputs.append, _as_rows(*args, *kwargs.values()))
            result = compute(*args, **kwargs)
            observe(report, _as_rows(*result) if isinstance(result, tuple) else _as_rows(result))
            return result

        wrap_method(owner, method, run)

    for path, module in recorder.model.named_modules():
        if kind := _kind(module):
            watch(module, "forward", kind, path, _settings(module))
    if (group := get_tp_group()).world_size > 1:
        watch(group, "all_reduce", "all-reduce", "of the TP group", {"ranks": group.world_size})
