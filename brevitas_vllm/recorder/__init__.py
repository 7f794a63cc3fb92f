"""A vLLM worker extension that records what a live engine computes, on each rank.

It attaches to vLLM's own modules, and sees inside a quantization method only through
`vllm_utils.tracing`. `lockstep/sites` defines what is recorded at each kind of site.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..engines.failures import reporting_failures
from ..engines.heartbeat import BeatingOnTorchCalls, beating
from ..engines.job import RECORDED_VARIABLE, FloatLayer
from ..lockstep.recordings.sampling import RowSampling
from ..lockstep.recordings.spill import to_bytes
from ..vllm_compat.attention_hooks import add_attention_hook
from ..vllm_utils.observing import OBSERVER, observe_graphs
from . import attention, embedding, experts, float_layers, linear, logits, lora, ops, router, steps
from .base import RankRecorder, wrap_method

# To record another kind of site, write its module and add its function here.
_SHARED = ops.attach, attention.attach, router.attach, experts.attach, logits.attach
_ATTACH: dict[str, Sequence[Callable[[RankRecorder], None]]] = {
    "quantized": (embedding.attach, linear.attach, float_layers.attach_head, *_SHARED),
    "float": (float_layers.attach, *_SHARED),
    "logits": (logits.attach,),
}
# What vLLM and the engine server call on a worker, from loading to the end of a run.
_WORKER_METHODS = (
    "load_model",
    "determine_available_memory",
    "initialize_from_config",
    "compile_or_warm_up_model",
    "brevitas_expect",
    "brevitas_load_adapter",
    "brevitas_start_recording",
    "execute_model",
    "sample_tokens",
    "brevitas_stop_recording",
    "brevitas_take_recording",
    "brevitas_take_tensors",
)


class Recorder:
    """vLLM mixes this class into its worker's, so our names have a prefix to avoid clashes."""

    def init_worker_extension(self: Any) -> None:
        """vLLM calls this before it loads the model."""

        def load_model(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with BeatingOnTorchCalls():
                load(*args, **kwargs)
            # vLLM compiles the model and captures its graphs next, and both must see the hooks.
            self._brevitas_recorder = RankRecorder(
                self.get_model(), self.model_config.get_hidden_size()
            )
            self.brevitas_attach(self._brevitas_recorder)
            steps.attach(self, self._brevitas_recorder)
            observe_graphs(torch.cuda.CUDAGraph)

        add_attention_hook(attention.keep_arguments)
        wrap_method(self, "load_model", load_model)
        for name in _WORKER_METHODS:
            setattr(self, name, reporting_failures(getattr(self, name)))
        # A scheduler that is stuck keeps sending empty batches, so `steps` beats for the others.
        for name in set(_WORKER_METHODS) - {"execute_model", "sample_tokens"}:
            setattr(self, name, beating(getattr(self, name)))

    def brevitas_attach(self, recorder: RankRecorder) -> None:
        for attach in _ATTACH[os.environ[RECORDED_VARIABLE]]:
            attach(recorder)

    def brevitas_expect(
        self: Any, layers: Sequence[FloatLayer], sampling: RowSampling | None
    ) -> None:
        self._brevitas_recorder.sampling = sampling
        for use in self._brevitas_recorder.on_float_layers:
            use(layers)

    def brevitas_load_adapter(self: Any, request: Any) -> str | list[str]:
        return lora.load_adapter(self, request)

    def brevitas_start_recording(self: Any, keeps_digests: bool) -> None:
        self._brevitas_recorder.keeps_digests = keeps_digests
        self._brevitas_recorder.begin_workload()
        OBSERVER.active = True

    def brevitas_stop_recording(self: Any) -> None:
        for finish in self._brevitas_recorder.after_workload:
            finish()
        OBSERVER.active = False

    def brevitas_take_recording(self: Any) -> bytes:
        return to_bytes(self._brevitas_recorder.recording)

    def brevitas_take_tensors(self: Any, size: int) -> tuple[int, bytes]:
        piece: tuple[int, bytes] = self._brevitas_recorder.file.pop(size)
        return piece
