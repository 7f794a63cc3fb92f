"""A vLLM worker extension that runs the op of a failure file, for `brevitas-vllm replay`.

The engine has a model of one block with random weights. It is there so that the op finds the
platform, the process groups and the attention back end that it would have in serving.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention.attention import Attention

from ..engines.job import REPLAYED, REPLAYED_VARIABLE
from ..lockstep.failure_file import FailedOp, load_failure
from ..recorder import Recorder
from ..recorder.base import RankRecorder, wrap_method
from ..vllm_compat.attention_hooks import Build, add_attention_hook
from ..vllm_utils.observing import OBSERVER, observe
from .ops import OPS


def _replay_attention(op: FailedOp, recorder: RankRecorder) -> None:
    """The engine runs a prompt in the saved chunks, and its attention gets the saved tensors."""
    (layer,) = (each for each in recorder.model.modules() if isinstance(each, Attention))
    position = op.settings["position"]

    def forward(attend: Callable[..., Tensor], query: Tensor, *_: Tensor) -> Tensor:
        if not OBSERVER.active:  # This is a profiling run.
            return attend(query, *_)
        start = sum(op.settings["chunks"][: len(recorder.recording.steps) - 1])
        rows = slice(start, start + len(query))
        key, value = (op.inputs[name][rows].flatten(1).to(query) for name in ("key", "value"))
        output = attend(op.inputs["query"].flatten(1).to(query).repeat(len(query), 1), key, value)
        if rows.start <= position < rows.stop:
            observe(partial(recorder.add, REPLAYED), output[[position - start]])
        return output

    wrap_method(layer, "forward", forward)


class Replayer(Recorder):
    def init_worker_extension(self: Any) -> None:
        self._brevitas_op = op = load_failure(Path(os.environ[REPLAYED_VARIABLE]))

        def build_as_saved(build: Build, layer: Any, arguments: Mapping[str, Any]) -> None:
            saved = {name: op.settings[name] for name in ("scale", "alibi_slopes")}
            saved["per_layer_sliding_window"] = op.settings["sliding_window"]
            build(layer, {**arguments, **saved})

        if op.op == "attention":
            add_attention_hook(build_as_saved)
        Recorder.init_worker_extension(self)

    def brevitas_attach(self: Any, recorder: RankRecorder) -> None:
        op = self._brevitas_op

        def run_op(*_: object) -> None:
            if OBSERVER.active:
                with set_current_vllm_config(self.vllm_config):
                    output = OPS[op.op](op, self.device, self.model_config.dtype)
                observe(partial(recorder.add, REPLAYED), output)

        if op.op == "attention":
            _replay_attention(op, recorder)
        else:
            recorder.model.register_forward_pre_hook(run_op)
