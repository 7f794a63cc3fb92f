"""Records a quantized embedding. `float_layers` uses the same hook for a float one."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from ..lockstep.sites.embedding import EmbeddingCall
from .base import RankRecorder, wrap_method
from .quantized import is_traceable, trace
from .tap import Tap


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead)


def watch_embedding(layer: nn.Module, on_call: Callable[[EmbeddingCall], None]) -> None:
    def report(ids: Tensor, output: Tensor) -> None:
        on_call(EmbeddingCall(ids.reshape(-1, 1).long(), output.reshape(-1, output.shape[-1])))

    tap = Tap(report)
    # vLLM's LoRA layer calls `forward` itself, and so would skip a hook.
    wrap_method(layer, "forward", lambda forward, ids: tap(ids, forward(ids)))


def attach(recorder: RankRecorder) -> None:
    for module in recorder.model.modules():
        if is_embedding(module) and is_traceable(module):
            (name,) = trace(recorder, module, recorder.add)
            watch_embedding(module, partial(recorder.add, name))
