"""A vLLM worker extension that records what a live engine computes, on each rank.

It attaches to vLLM's own modules, and sees inside a quantization method only through
`vllm_utils.tracing`. `lockstep/sites` defines what is recorded at each kind of site.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ...lockstep.serialization import to_bytes
from ..failures import reporting_failures
from ..job import FloatLayer
from . import attention, embedding, experts, float_layers, linear, logits, router, steps
from .base import RankRecorder

# To record another kind of site, write its module and add its function here.
_ATTACH: tuple[Callable[[RankRecorder], None], ...] = (
    embedding.attach,
    linear.attach,
    float_layers.attach,
    attention.attach,
    router.attach,
    experts.attach,
    logits.attach,
)
# What vLLM and the engine server call on a worker, from loading to the end of a run.
_WORKER_METHODS = (
    "load_model",
    "determine_available_memory",
    "initialize_from_config",
    "compile_or_warm_up_model",
    "brevitas_start_recording",
    "execute_model",
    "sample_tokens",
    "brevitas_take_recording",
)


class Recorder:
    """vLLM mixes this class into its worker's, so our names have a prefix to avoid clashes."""

    def init_worker_extension(self: Any) -> None:
        """vLLM calls this before it loads the model."""
        self.load_model = attention.keeping_arguments()(self.load_model)
        for name in _WORKER_METHODS:
            setattr(self, name, reporting_failures(getattr(self, name)))

    def brevitas_expect_float_layers(self: Any, layers: Sequence[FloatLayer]) -> None:
        self._brevitas_float_layers = layers

    def brevitas_start_recording(self: Any) -> None:
        self._brevitas_recorder = RankRecorder(
            self.get_model(),
            float_layers=self._brevitas_float_layers,
            eager=self.model_config.enforce_eager,
        )
        steps.attach(self, self._brevitas_recorder)
        for attach in _ATTACH:
            attach(self._brevitas_recorder)

    def brevitas_take_recording(self: Any) -> bytes:
        for finish in self._brevitas_recorder.finishers:
            finish()
        return to_bytes(self._brevitas_recorder.recording)
