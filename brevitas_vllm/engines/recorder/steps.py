"""Begins a step of the recording for each batch that vLLM's scheduler sends to the worker."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...lockstep.recording import ScheduledTokens, Step
from .base import RankRecorder, wrap_method


def _batch_order(runner: Any, scheduler_output: Any) -> Sequence[str]:
    """The requests in the order of the batch's rows. A model runner may sort them."""
    # vLLM's V2 runner makes an input batch for each step, and the V1 runner keeps a single one.
    owners: Any = getattr(runner, "execute_model_state", None), runner
    batches = (owner.input_batch for owner in owners if hasattr(owner, "input_batch"))
    return next((batch.req_ids for batch in batches), list(scheduler_output.num_scheduled_tokens))


def _scheduled(runner: Any, scheduler_output: Any) -> list[ScheduledTokens]:
    counts, cached = scheduler_output.num_scheduled_tokens, scheduler_output.scheduled_cached_reqs
    starts = {new.req_id: new.num_computed_tokens for new in scheduler_output.scheduled_new_reqs}
    starts |= zip(cached.req_ids, cached.num_computed_tokens, strict=True)
    order = _batch_order(runner, scheduler_output)
    return [ScheduledTokens(request, starts[request], counts[request]) for request in order]


def _record_model_inputs(model: Any, steps: list[Step]) -> None:
    """Lockstep checks these against the schedule, so it notices if rows have the wrong names."""

    def embed_input_ids(embed: Callable[..., Tensor], ids: Tensor, *args: Any, **kw: Any) -> Tensor:
        steps[-1].input_ids = ids.tolist()
        return embed(ids, *args, **kw)

    def before_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = dict(zip(("input_ids", "positions"), args, strict=False)) | kwargs
        # A model that takes images gets embeddings, and later pipeline stages get hidden states.
        if inputs.get("input_ids") is not None:
            steps[-1].input_ids = inputs["input_ids"].tolist()
        # With images, positions have an axis each for time, height and width.
        steps[-1].positions = torch.atleast_2d(inputs["positions"])[0].tolist()

    model.register_forward_pre_hook(before_forward, with_kwargs=True)
    if hasattr(model, "embed_input_ids"):
        wrap_method(model, "embed_input_ids", embed_input_ids)


def attach(worker: Any, recorder: RankRecorder) -> None:
    steps = recorder.recording.steps

    def execute_model(execute: Callable[..., Any], scheduler_output: Any) -> Any:
        # The scheduler also sends empty batches, which only say that requests have finished.
        if not scheduler_output.total_num_scheduled_tokens:
            return execute(scheduler_output)
        steps.append(Step())
        output = execute(scheduler_output)
        steps[-1].scheduled = _scheduled(worker.model_runner, scheduler_output)
        return output

    wrap_method(worker, "execute_model", execute_model)
    _record_model_inputs(recorder.model, steps)
