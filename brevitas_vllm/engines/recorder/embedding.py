"""Records a quantized embedding. `float_layers` uses the same hook for a float one."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from ...lockstep.sites.embedding import EmbeddingCall
from ...vllm_utils.tracing import snapshot
from .base import RankRecorder
from .quantized import is_traceable, trace


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, VocabParallelEmbedding) and not isinstance(module, ParallelLMHead)


def watch_embedding(layer: nn.Module, on_call: Callable[[EmbeddingCall], None]) -> None:
    def report(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        ids = snapshot(args[0].reshape(-1, 1).long())
        on_call(EmbeddingCall(ids, snapshot(output.reshape(-1, output.shape[-1]))))

    layer.register_forward_hook(report)


def attach(recorder: RankRecorder) -> None:
    for module in recorder.model.modules():
        if is_embedding(module) and is_traceable(module):
            (name,) = trace(recorder, module, recorder.add)
            watch_embedding(module, partial(recorder.add, name))
