"""The workload that runs the same requests in different batches. `invariance.py` compares them."""

from dataclasses import replace

from ..recordings.engine_run import EngineRun
from ..recordings.requests import Request, Sampling
from .base import Coverage, EngineFacts, Plan, Prompts, fitted, uneven_lengths

ALONE, IN_A_CROWD = "alone", "in a crowd"
IN_CHUNKS, FROM_THE_CACHE = "in other chunks", "from the prefix cache"
_ANSWER, _CROWD, _CROWD_TOKENS = 4, 70, 400
# Attention may split the keys of a request that is this long.
_LONG_PROMPT = 299
# A pipeline takes several steps for each token, and a step with nothing to run costs nothing.
_STEPS_PER_VARIANT = 16 * _ANSWER
# The tokens of each step, while a request runs in other chunks.
_CHUNKS = 7, 1, 2, 19, 33


def invariant(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    def probe(length: int) -> Request:
        # With one allowed token, each variant decodes the same tokens even if its logits differ.
        tokens = prompts.tokens(max(1, min(length, facts.max_model_len - _ANSWER)))
        return Request(tokens, None, _ANSWER, Sampling(allowed_token_ids=prompts.tokens(1)))

    whole = facts.max_num_batched_tokens
    requests, budgets = list[Request](), list[int]()

    def add(together: list[Request], variant: str, steps: list[int], salt: str = "") -> None:
        """Only requests with the same salt share cache blocks."""
        own = {"variant": variant, "cache_salt": salt or variant, "arrival": len(budgets)}
        requests.extend(replace(each, **own) for each in together)  # type: ignore[arg-type]
        budgets.extend([*steps, *[whole] * _STEPS_PER_VARIANT])

    probes = [probe(max(facts.block_size + 11, _LONG_PROMPT)), probe(3)]
    for each in probes:
        add([each], ALONE, [whole])
    count = max(1, min(_CROWD, facts.max_num_seqs - len(probes)))
    tokens = max(_CROWD_TOKENS, facts.largest_graph)
    lengths = uneven_lengths(tokens, count, prompts, max(1, facts.max_model_len - _ANSWER))
    # The crowd shrinks with each step, so each decoded token is in a batch of another size.
    crowd = [
        Request(prompts.tokens(length), None, _ANSWER - (at % 8).bit_length(), arrival=len(budgets))
        for at, length in enumerate(lengths)
    ]
    requests += crowd[: count // 2]
    add(probes, IN_A_CROWD, [whole])
    requests += crowd[count // 2 :]
    add(probes[:1], IN_CHUNKS, [*_CHUNKS])
    if facts.enable_prefix_caching:
        add(probes[:1], FROM_THE_CACHE, [whole], ALONE)
    return fitted(facts, Plan(requests, budgets))


def invariant_coverage(run: EngineRun, facts: EngineFacts) -> Coverage:
    ran = [
        (run.requests[each.request_id], each, len(step.scheduled))
        for step in run.recordings[0].steps
        for each in step.scheduled
    ]
    firsts = {x.variant: each for x, each, _ in reversed(ran) if x.variant}
    done = {
        IN_A_CROWD: any(x.variant == IN_A_CROWD and count > 1 for x, _, count in ran),
        IN_CHUNKS: any(x.variant == IN_CHUNKS and 0 < y.start < len(x.tokens) for x, y, _ in ran),
        FROM_THE_CACHE: FROM_THE_CACHE in firsts and firsts[FROM_THE_CACHE].start > 0,
    }
    if any(x.variant == ALONE and count > 1 for x, _, count in ran):
        return Coverage(False, "its requests did not run alone")
    summary = ", ".join(["the same requests alone", *(name for name in done if done[name])])
    gaps = [f"none ran {name}" for name in done if not done[name]]
    return Coverage(any(done.values()), summary, gaps)
