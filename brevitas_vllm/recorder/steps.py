"""Begins a step of the recording for each batch that vLLM's scheduler sends to the worker."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase

from ..engines.failures import reporting_failures
from ..engines.heartbeat import beat
from ..lockstep.recordings.recording import ScheduledTokens
from ..vllm_utils.observing import OBSERVER, observe
from .base import RankRecorder, wrap_method


def _batch_order(runner: Any, scheduler_output: Any) -> Sequence[str]:
    """The requests in the order of the batch's rows. A model runner may sort them."""
    # vLLM's V2 runner makes an input batch for each step, and the V1 runner keeps a single one.
    owners: Any = getattr(runner, "execute_model_state", None), runner
    batches = (owner.input_batch for owner in owners if hasattr(owner, "input_batch"))
    return next((batch.req_ids for batch in batches), list(scheduler_output.num_scheduled_tokens))


def _recurrent_group(config: Any, kv_cache_config: Any) -> int | None:
    """The index of the first group of layers whose cache blocks hold a recurrent state."""
    # vLLM only passes the class to `isinstance`, so an abstract one is safe.
    recurrent = get_layers_from_vllm_config(config, MambaBase).keys()  # type: ignore[type-abstract]
    groups = enumerate(kv_cache_config.kv_cache_groups)
    return next((index for index, group in groups if recurrent & group.layer_names), None)


def _state_blocks(blocks: Sequence[Sequence[int]] | None, group: int | None) -> tuple[int, ...]:
    """Block 0 stands for each earlier state that the request does not need."""
    return tuple(filter(None, blocks[group])) if blocks and group is not None else ()


def _scheduled(
    runner: Any, scheduler_output: Any, recurrent_group: int | None
) -> list[ScheduledTokens]:
    counts, cached = scheduler_output.num_scheduled_tokens, scheduler_output.scheduled_cached_reqs
    starts = {new.req_id: new.num_computed_tokens for new in scheduler_output.scheduled_new_reqs}
    starts |= zip(cached.req_ids, cached.num_computed_tokens, strict=True)
    drafts = scheduler_output.scheduled_spec_decode_tokens
    # There is a list of blocks for each group of layers, and the groups share one pool.
    blocks = {new.req_id: new.block_ids for new in scheduler_output.scheduled_new_reqs}
    blocks |= zip(cached.req_ids, cached.new_block_ids, strict=True)
    return [
        ScheduledTokens(
            *(request, starts[request], counts[request], len(drafts.get(request, ()))),
            tuple(chain.from_iterable(blocks[request] or ())),
            _state_blocks(blocks[request], recurrent_group),
        )
        for request in _batch_order(runner, scheduler_output)
    ]


def _after_rejections(
    scheduled: list[ScheduledTokens], positions: Sequence[int]
) -> list[ScheduledTokens]:
    """A scheduler that runs ahead counts drafts as accepted, and the model runner corrects that.

    Lockstep still checks the tokens at these positions against those of the request.
    """
    rows = accumulate((each.count for each in scheduled), initial=0)
    pairs = zip(scheduled, rows, strict=False)
    return [replace(each, start=min(each.start, positions[row])) for each, row in pairs]


def _record_model_inputs(recorder: RankRecorder) -> None:
    """Lockstep checks these against the schedule, so it notices if rows have the wrong names."""

    def keep_ids(ids: Tensor) -> None:
        recorder.step.input_ids = ids.tolist()

    def keep_positions(positions: Tensor) -> None:
        # With images, positions have an axis each for time, height and width.
        recorder.step.positions = torch.atleast_2d(positions)[0].tolist()

    def embed_input_ids(embed: Callable[..., Tensor], ids: Tensor, *args: Any, **kw: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            observe(keep_ids, ids)
        return embed(ids, *args, **kw)

    def before_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        # vLLM also runs the model to profile it and to capture its graphs.
        beat()
        inputs = dict(zip(("input_ids", "positions"), args, strict=False)) | kwargs
        # A model that takes images gets embeddings, and later pipeline stages get hidden states.
        if inputs.get("input_ids") is not None:
            observe(keep_ids, inputs["input_ids"])
        observe(keep_positions, inputs["positions"])

    recorder.model.register_forward_pre_hook(before_forward, with_kwargs=True)
    if hasattr(recorder.model, "embed_input_ids"):
        wrap_method(recorder.model, "embed_input_ids", embed_input_ids)


def attach(worker: Any, recorder: RankRecorder) -> None:
    config = worker.vllm_config
    runs_ahead = config.speculative_config and config.scheduler_config.async_scheduling
    recurrent_group = None

    def initialize_from_config(initialize: Callable[..., None], kv_cache_config: Any) -> None:
        nonlocal recurrent_group
        recurrent_group = _recurrent_group(config, kv_cache_config)
        initialize(kv_cache_config)

    def execute_model(execute: Callable[..., Any], scheduler_output: Any) -> Any:
        # The scheduler also sends empty batches, which only say that requests have finished.
        if tokens := scheduler_output.total_num_scheduled_tokens:
            beat()
        if not (OBSERVER.active and tokens):
            return execute(scheduler_output)
        step = recorder.begin_step(tokens)
        output = execute(scheduler_output)
        step.scheduled = _scheduled(worker.model_runner, scheduler_output, recurrent_group)
        state = getattr(worker.model_runner, "execute_model_state", None)
        recorder.hidden_states = getattr(state, "hidden_states", None)
        if runs_ahead and step.positions:
            step.scheduled = _after_rejections(step.scheduled, step.positions)
        return output

    wrap_method(worker, "initialize_from_config", initialize_from_config)
    wrap_method(worker, "execute_model", reporting_failures(execute_model))
    _record_model_inputs(recorder)
