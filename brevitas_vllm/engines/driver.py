"""Steps an engine through a workload's plan, and collects what its workers recorded.

vLLM's scheduler makes every decision. A plan only gives it fewer tokens for a step, or fewer or
other free cache blocks, as other requests would. So one engine can run every workload.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count
from typing import Any

from ..lockstep.recordings.requests import Request
from ..lockstep.workloads.base import EngineFacts, Plan
from ..utils.patching import replaced_attributes
from ..vllm_compat.contracts.engines import BAD_WORD_TOKENS
from .adapters import load_adapter, lora_request

_BYTES_PER_MESSAGE = 1 << 23


def scheduler_of(llm: Any) -> Any:
    return llm.llm_engine.engine_core.engine_core.scheduler


def _sampling_params(request: Request) -> Any:
    from vllm import SamplingParams

    settings = asdict(request.sampling)
    bad_words = settings.pop("bad_words")
    params = SamplingParams(
        max_tokens=request.max_tokens, ignore_eos=True, detokenize=False, **settings
    )
    BAD_WORD_TOKENS.set(bad_words, params)
    return params


def _enqueue(llm: Any, request: Request) -> list[str]:
    """Returns the id by which the scheduler names each of the request's samples."""
    from vllm.exceptions import VLLMValidationError

    prompt: Any = {"prompt_token_ids": request.tokens}
    if image := request.image:
        prompt = {"prompt_token_ids": image.prompt, "multi_modal_data": {"image": image.pixels}}
    prompt |= {"cache_salt": request.cache_salt} if request.cache_salt else {}
    adapter, known = request.adapter and lora_request(request.adapter), scheduler_of(llm).requests
    count = len(known)
    try:
        llm.enqueue([prompt], _sampling_params(request), lora_request=adapter, use_tqdm=False)
    except VLLMValidationError:
        # Some engines score no prompts, as with LoRA on the head. The verdict then says so.
        if request.sampling.prompt_logprobs is None:
            raise
    return list(known)[count:]


def _numbers(tops: Any) -> list[dict[int, float]]:
    return [{token: entry.logprob for token, entry in top.items()} for top in tops if top]


def _answered(request: Request, output: Any, sample: Any) -> Request:
    return replace(
        request,
        answer=list(sample.token_ids),
        logprobs=_numbers(sample.logprobs or ()),
        prompt_logprobs=_numbers(output.prompt_logprobs or ()),
        aborted_at=None,
    )


def _abort(llm: Any, request_id: str, request: Request) -> Request:
    answer = list(scheduler_of(llm).requests[request_id].output_token_ids)
    llm.llm_engine.abort_request([request_id], internal=True)
    return replace(request, answer=answer)


def _sort_free_blocks(scheduler: Any, *, last_first: bool) -> None:
    """vLLM hands out free blocks in the order in which they were freed."""
    pool = scheduler.kv_cache_manager.block_pool
    blocks = pool.get_new_blocks(pool.get_num_free_blocks())
    pool.free_blocks(sorted(blocks, key=lambda block: block.block_id, reverse=last_first))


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


def _step(llm: Any, tokens: int) -> list[Any]:
    """Runs a step of up to this many tokens, and returns the requests that it has finished."""
    scheduler = scheduler_of(llm)
    # Under batch invariance, some scans take only chunks of this size, and would wait forever.
    if (alignment := getattr(scheduler, "prefill_chunk_alignment", 1)) > 1:
        tokens = max(tokens, alignment + len(scheduler.running))
    # A pipeline would spread a plan's few tokens over its stages, and fill no step.
    uncapped = {"pp_microbatch_cap": None} if hasattr(scheduler, "pp_microbatch_cap") else {}
    with replaced_attributes(scheduler, max_num_scheduled_tokens=tokens, **uncapped):
        return [output for output in llm.llm_engine.step() if output.finished]


def run_plan(llm: Any, plan: Plan, facts: EngineFacts, banned: Sequence[int]) -> dict[str, Request]:
    """Returns the requests with their answers, by the scheduler's ids."""
    engine, scheduler = llm.llm_engine, scheduler_of(llm)
    for adapter in dict.fromkeys(each.adapter for each in plan.requests if each.adapter):
        load_adapter(llm, adapter)
    waiting = [replace(each, sampling=each.sampling.banning(banned)) for each in plan.requests]
    budgets = [min(tokens, facts.max_num_batched_tokens) for tokens in plan.step_tokens]
    if not (budgets and facts.enable_chunked_prefill):
        budgets = [facts.max_num_batched_tokens]
    requests, aborted = dict[str, Request](), dict[str, Request]()
    outputs, squeeze = list[Any](), _CacheSqueeze(scheduler)
    for step in count():
        for key, each in requests.items():
            if each.aborted_at == step and key in scheduler.requests:
                aborted[key] = _abort(llm, key, each)
        if step in plan.takes_last_blocks_at:
            _sort_free_blocks(scheduler, last_first=True)
        for each in waiting:
            requests |= dict.fromkeys(_enqueue(llm, each), each) if each.arrival == step else {}
        if engine.has_unfinished_requests():
            outputs += _step(llm, budgets[min(step, len(budgets) - 1)])
        elif all(each.arrival <= step for each in waiting):
            break
        if plan.squeezes_cache:
            squeeze.after_step()
    squeeze.release()
    # No workload may hit the blocks of another, since each is compared on its own.
    llm.reset_prefix_cache()
    if plan.takes_last_blocks_at:
        _sort_free_blocks(scheduler, last_first=False)
    # An output has the number of its request, in the order in which they were added.
    outputs.sort(key=lambda output: int(output.request_id))
    samples = [(x, own) for x in outputs for own in sorted(x.outputs, key=lambda own: own.index)]
    ended = zip((key for key in requests if key not in aborted), samples, strict=True)
    return requests | aborted | {key: _answered(requests[key], *own) for key, own in ended}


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
