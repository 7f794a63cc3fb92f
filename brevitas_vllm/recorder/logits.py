"""Records what the model's `compute_logits` returns."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..lockstep.recordings.digests import digest_of_each_row
from ..lockstep.sites.logits import LOGITS, LogitsCall
from ..vllm_utils.observing import observe
from .base import RankRecorder, wrap_method


def _add_prompt_logits(recorder: RankRecorder, hidden: Tensor, x: Tensor, logits: Tensor) -> None:
    """Each model runner picks a prompt's rows in its own way, so they are found by their values."""
    if hidden.shape[1:] == x.shape[1:]:
        index_of = {digest: at for at, digest in enumerate(digest_of_each_row(x).tolist())}
        for row, digest in enumerate(digest_of_each_row(hidden[: recorder.tokens]).tolist()):
            if (at := index_of.get(digest)) is not None:
                recorder.step.prompt_logits[row] = recorder.spilled(logits[at : at + 1])


def attach(recorder: RankRecorder) -> None:
    def compute_logits(compute: Callable[..., Any], x: Tensor, *args: Any, **kw: Any) -> Any:
        # Where logits are gathered to the first rank only, the other ranks get None.
        if (logits := compute(x, *args, **kw)) is not None:
            # After the sampler's logits, vLLM computes those that score the prompts.
            if recorder.step_is_over and isinstance(recorder.hidden_states, Tensor):
                observe(partial(_add_prompt_logits, recorder), recorder.hidden_states, x, logits)
            observe(partial(recorder.add, LOGITS), LogitsCall(logits))
        observe(lambda: setattr(recorder, "step_is_over", True))
        return logits

    wrap_method(recorder.model, "compute_logits", compute_logits)
