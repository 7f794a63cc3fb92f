"""Records what the model's `compute_logits` returns."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..lockstep.sites.logits import LOGITS, LogitsCall
from ..vllm_utils.observing import observe
from .base import RankRecorder, wrap_method


def attach(recorder: RankRecorder) -> None:
    def compute_logits(compute: Callable[..., Tensor | None], *args: Any, **kw: Any) -> Any:
        # Where logits are gathered to the first rank only, the other ranks get None.
        if (logits := compute(*args, **kw)) is not None:
            observe(partial(recorder.add, LOGITS), LogitsCall(logits))
        observe(lambda: setattr(recorder, "step_is_over", True))
        return logits

    wrap_method(recorder.model, "compute_logits", compute_logits)
