"""Reads from a workload's recording whether the engine really got into its regime."""

from collections.abc import Iterator

from ..recordings.engine_run import EngineRun
from ..recordings.recording import ScheduledTokens
from .base import Coverage, EngineFacts, long_length

_MANY_REQUESTS, _MANY_TOKENS = 64, 1024


def _scheduled(run: EngineRun) -> Iterator[tuple[ScheduledTokens, int]]:
    """Each with the position after the last that its request had run before, or 0."""
    ends: dict[str, int] = {}
    for step in run.recordings[0].steps:
        for each in step.scheduled:
            yield each, ends.get(each.request_id, 0)
            ends[each.request_id] = each.start + each.count - each.drafts


def short(run: EngineRun, facts: EngineFacts) -> Coverage:
    image = ", one with an image" * any(request.image for request in run.requests.values())
    return Coverage(True, f"{len(run.requests)} requests{image}, in {len(run.steps)} steps")


def long(run: EngineRun, facts: EngineFacts) -> Coverage:
    request_id, request = max(run.requests.items(), key=lambda item: len(item[1].tokens))
    own = [each for each, _ in _scheduled(run) if each.request_id == request_id]
    chunks, last = sum(s.start < len(request.tokens) for s in own), int(run.position_of.max())
    blocks = last // facts.block_size + 1
    summary = f"to position {last}, in {chunks} chunks and {blocks} cache blocks"
    summary += "".join(f", past {name} ({n})" for name, n in facts.limits.items() if n <= last)
    gaps = [f"it did not pass {name} ({n})" for name, n in facts.limits.items() if n > last]
    if facts.max_model_len < long_length({}):
        gaps.append(f"it was shrunk to fit max_model_len {facts.max_model_len}")
    if not facts.enable_chunked_prefill:
        gaps.append("the engine has chunked prefill off")
    is_chunked = chunks > 1 or not facts.enable_chunked_prefill
    return Coverage(is_chunked and blocks > 1 and chunks < len(own), summary, gaps)


def crowded(run: EngineRun, facts: EngineFacts) -> Coverage:
    most, sizes = max(len(step.scheduled) for step in run.recordings[0].steps), run.step_sizes
    summary = f"up to {most} requests at once, in steps of {min(sizes)} to {max(sizes)} tokens"
    largest = min(facts.max_num_batched_tokens, facts.max_num_seqs * (facts.max_model_len // 2))
    # Class n has the sizes above 2 ** (n - 1), and up to 2 ** n.
    classes = {(size - 1).bit_length() for size in sizes}
    missing = [str(2**n) for n in range(max(classes)) if n not in classes]
    gaps = [f"no step's size rounds up to {', '.join(missing)}"] if missing else []
    if facts.max_num_seqs < _MANY_REQUESTS or largest <= _MANY_TOKENS:
        gaps.append("it was shrunk to fit the engine's limits on a batch")
    many_requests = most >= min(_MANY_REQUESTS, facts.max_num_seqs, facts.max_num_batched_tokens)
    return Coverage(many_requests and max(sizes) >= min(_MANY_TOKENS, largest), summary, gaps)


def prefix(run: EngineRun, facts: EngineFacts) -> Coverage:
    hits = [each.start for each, end in _scheduled(run) if each.start and not end]
    return Coverage(bool(hits), f"{len(hits)} requests took {sum(hits)} tokens from the cache")


def preempted(run: EngineRun, facts: EngineFacts) -> Coverage:
    again = [end - each.start for each, end in _scheduled(run) if each.start < end]
    summary = f"{len(again)} evicted requests resumed, and computed {sum(again)} tokens again"
    return Coverage(bool(again), summary)


def sampled(run: EngineRun, facts: EngineFacts) -> Coverage:
    draws = sum(len(each.answer) for each in run.requests.values() if each.sampling.temperature)
    if not facts.logprobs_mode.startswith("raw"):
        gap = f"log-probabilities are not compared with logprobs_mode {facts.logprobs_mode}"
        return Coverage(bool(draws), f"{draws} draws", [gap])
    returned = sum(len(top) for each in run.requests.values() for top in each.logprobs)
    return Coverage(bool(draws and returned), f"{draws} draws and {returned} log-probabilities")


def speculative(run: EngineRun, facts: EngineFacts) -> Coverage:
    drafts = sum(each.drafts for each, _ in _scheduled(run))
    # Apart from drafts, a request runs every position once. It skips those that it accepted.
    accepted = sum(max(0, each.start - end) for each, end in _scheduled(run) if end)
    summary = f"{accepted} drafts accepted and {drafts - accepted} rejected"
    return Coverage(0 < accepted < drafts, summary)


def text(run: EngineRun, facts: EngineFacts) -> Coverage:
    tokens = sum(len(each.tokens) for each in run.requests.values())
    return Coverage(True, f"{tokens:,} tokens of your text, in {len(run.requests)} prompts")
