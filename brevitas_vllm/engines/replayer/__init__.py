"""A vLLM worker extension that runs the op of a failure file, for `brevitas-vllm replay`.

The engine has a model of one block with random weights. It is there so that the op finds the
platform, the process groups and the attention back end that it would have in serving.
"""

import inspect
import os
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention.attention import Attention

from ...lockstep.failure_file import FailedOp, load_failure
from ...utils.patching import replaced_attributes
from ...vllm_utils.observing import observe
from ..job import REPLAYED, REPLAYED_VARIABLE
from ..recorder import Recorder
from ..recorder.base import RankRecorder, wrap_method
from .ops import OPS


def _replay_attention(op: FailedOp, recorder: RankRecorder) -> None:
    """The engine runs a prompt in the saved chunks, and its attention gets the saved tensors."""
    (layer,) = (each for each in recorder.model.modules() if isinstance(each, Attention))
    position, steps = op.settings["position"], recorder.recordings

    def forward(attend: Callable[..., Tensor], query: Tensor, *_: Tensor) -> Tensor:
        if not steps:  # This is a profiling run.
            return attend(query, *_)
        start = sum(op.settings["chunks"][: len(steps[-1].steps) - 1])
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
        build = Attention.__init__

        @wraps(build)
        def build_as_saved(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(build).bind(*args, **kwargs)
            given.arguments["per_layer_sliding_window"] = op.settings["sliding_window"]
            given.arguments.update({name: op.settings[name] for name in ("scale", "alibi_slopes")})
            build(*given.args, **given.kwargs)

        def load_model(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            with replaced_attributes(Attention, __init__=build_as_saved):
                load(*args, **kwargs)

        Recorder.init_worker_extension(self)
        if op.op == "attention":
            wrap_method(self, "load_model", load_model)

    def brevitas_attach(self: Any, recorder: RankRecorder) -> None:
        op = self._brevitas_op

        def run_op(*_: object) -> None:
            if recorder.recordings:
                with set_current_vllm_config(self.vllm_config):
                    output = OPS[op.op](op, self.device, self.model_config.dtype)
                observe(partial(recorder.add, REPLAYED), output)

        if op.op == "attention":
            _replay_attention(op, recorder)
        else:
            recorder.model.register_forward_pre_hook(run_op)
