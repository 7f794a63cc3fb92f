"""Steps an engine through a workload's plan, and collects what its workers recorded.

vLLM's scheduler makes every decision. A plan only gives it fewer tokens for a step or fewer free
cache blocks, as other requests would, so that one engine can run every workload.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count
from typing import Any

from ..lockstep.recordings.requests import Request
from ..lockstep.workloads.base import EngineFacts, Plan
from ..utils.patching import replaced_attributes
from .adapters import load_adapter, lora_request

_BAN = -100.0
_BYTES_PER_MESSAGE = 1 << 23


def scheduler_of(llm: Any) -> Any:
    return llm.llm_engine.engine_core.engine_core.scheduler


def _enqueue(llm: Any, request: Request) -> str:
    """Returns the id by which the scheduler names the request."""
    from vllm import SamplingParams

    prompt: Any = {"prompt_token_ids": request.tokens}
    if image := request.image:
        prompt = {"prompt_token_ids": image.prompt, "multi_modal_data": {"image": image.pixels}}
    sampling = SamplingParams(
        max_tokens=request.max_tokens, ignore_eos=True, detokenize=False, **asdict(request.sampling)
    )
    adapter = request.adapter and lora_request(request.adapter)
    request_id: str = llm.enqueue([prompt], sampling, lora_request=adapter, use_tqdm=False)[0]
    return request_id


def _answered(request: Request, output: Any) -> Request:
    tops = output.logprobs or ()
    logprobs = [{token: entry.logprob for token, entry in top.items()} for top in tops]
    return replace(request, answer=list(output.token_ids), logprobs=logprobs)


class _CacheSqueeze:
    """Takes the KV cache's free blocks away, until the scheduler has had to preempt a request."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._pool = scheduler, scheduler.kv_cache_manager.block_pool
        self._held: list[Any] = []
        self._has_preempted = False

    def after_step(self) -> None:
        requests = self._scheduler.requests.values()
        self._has_preempted |= any(request.num_preemptions for request in requests)
        if not self._scheduler.running:
            self.release()
        # A sliding window frees blocks as it moves, so taking them once would not be enough.
        elif not self._has_preempted and any(each.num_output_tokens for each in requests):
            self._held += self._pool.get_new_blocks(self._pool.get_num_free_blocks())

    def release(self) -> None:
        self._pool.free_blocks(self._held)
        self._held = []


def run_plan(llm: Any, plan: Plan, facts: EngineFacts, banned: Sequence[int]) -> dict[str, Request]:
    """Returns the requests with their answers, by the scheduler's ids."""
    engine, scheduler = llm.llm_engine, scheduler_of(llm)
    for adapter in dict.fromkeys(each.adapter for each in plan.requests if each.adapter):
        load_adapter(llm, adapter)
    bias = dict.fromkeys(banned, _BAN) or None
    waiting = [replace(r, sampling=replace(r.sampling, logit_bias=bias)) for r in plan.requests]
    budgets = [min(tokens, facts.max_num_batched_tokens) for tokens in plan.step_tokens]
    if not (budgets and facts.enable_chunked_prefill):
        budgets = [facts.max_num_batched_tokens]
    requests, outputs, squeeze = dict[str, Request](), list[Any](), _CacheSqueeze(scheduler)
    for step in count():
        requests |= {_enqueue(llm, each): each for each in waiting if each.arrival == step}
        if len(outputs) == len(waiting):
            break
        budget = budgets[min(step, len(budgets) - 1)]
        with replaced_attributes(scheduler, max_num_scheduled_tokens=budget):
            outputs += [output for output in engine.step() if output.finished]
        if plan.squeezes_cache:
            squeeze.after_step()
    squeeze.release()
    # No workload may hit the blocks of another, since each is compared on its own.
    llm.reset_prefix_cache()
    # An output has the number of its request, in the order in which they were added.
    outputs.sort(key=lambda output: int(output.request_id))
    pairs = zip(requests.items(), outputs, strict=True)
    return {key: _answered(request, output.outputs[0]) for (key, request), output in pairs}


def take_recordings(llm: Any) -> list[tuple[bytes, str]]:
    """The tensors come in messages too, so that ranks on other machines need no shared disk."""
    recordings = llm.collective_rpc("brevitas_take_recording")
    files = [tempfile.NamedTemporaryFile(delete=False) for _ in recordings]  # noqa: SIM115
    left = True
    while left:
        pieces = llm.collective_rpc("brevitas_take_tensors", args=(_BYTES_PER_MESSAGE,))
        for file, (offset, content) in zip(files, pieces, strict=True):
            file.seek(offset)
            file.write(content)
        left = any(offset for offset, _ in pieces)
    for file in files:
        file.close()
    return [(recording, file.name) for recording, file in zip(recordings, files, strict=True)]
