"""The workloads on the rest of a request's life: a long answer, its logits processors, its end."""

from dataclasses import replace

from ..recordings.engine_run import EngineRun
from ..recordings.requests import PROCESSORS, Request, Sampling
from .base import Coverage, EngineFacts, Plan, Prompts, fitted, long_length

LONG_ANSWER = 300
_DRAWS, _REQUESTS_PER_SETTING = 16, 3
# This puts a token above all others, whatever the model makes of it.
CERTAIN = 100.0
PENALTIES = (
    Sampling(repetition_penalty=1.3),
    Sampling(repetition_penalty=4.0),
    Sampling(presence_penalty=0.5),
    Sampling(presence_penalty=2.0),
    Sampling(frequency_penalty=0.2),
    Sampling(frequency_penalty=2.0),
    Sampling(repetition_penalty=2.0, presence_penalty=-0.5, frequency_penalty=1.0),
)


def words_without_eos(prompts: Prompts, facts: EngineFacts, count: int) -> list[int]:
    """Until `min_tokens`, vLLM also bans the model's own stop tokens."""
    some = prompts.generator.sample(prompts.words, count + len(facts.eos_tokens))
    return [word for word in some if word not in facts.eos_tokens][:count]


def decoded(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    count = max(2, min(LONG_ANSWER, facts.max_model_len - 8))
    # One answer crosses the nearest sliding window or other limit that the others do not.
    reach = min(facts.max_model_len, long_length(facts.limits))
    ahead = (n - count // 2 for n in facts.limits.values() if count < n <= reach - count // 2)
    # A recurrent model's cache blocks can be longer than an answer.
    before_an_edge = max(5, min(facts.block_size - count // 2, facts.max_model_len - count))
    # Few tokens and a penalty for each use make the choice depend on the whole answer.
    counted = Sampling(
        frequency_penalty=0.5, allowed_token_ids=words_without_eos(prompts, facts, 4)
    )
    requests = [
        Request(prompts.tokens(before_an_edge), max_tokens=count, sampling=counted),
        Request(
            prompts.tokens(min(ahead, default=8)),
            max_tokens=count,
            sampling=Sampling(1.0, seed=prompts.seed()),
        ),
    ]
    return fitted(facts, Plan(requests))


def decoded_coverage(run: EngineRun, facts: EngineFacts) -> Coverage:
    spans = [(len(x.tokens), len(x.tokens) + len(x.answer)) for x in run.requests.values()]
    count = max(stop - start for start, stop in spans)
    blocks = max(
        (stop - 2) // facts.block_size - start // facts.block_size for start, stop in spans
    )
    crossed = [name for name, n in facts.limits.items() if any(a <= n < b - 1 for a, b in spans)]
    summary = f"answers of {count} tokens, which added {blocks} cache blocks"
    summary += "".join(f", across {name}" for name in crossed)
    gaps = [f"it was shrunk to fit max_model_len {facts.max_model_len}"] * (count < LONG_ANSWER)
    gaps += ["no answer crossed the end of a cache block"] * (not blocks)
    return Coverage(count >= min(LONG_ANSWER, facts.max_model_len - 8), summary, gaps)


def reused(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    """The first requests have every kind of state, so that any which is left behind shows."""
    stop, *few = words_without_eos(prompts, facts, 7)
    stateful = replace(
        PENALTIES[-1],
        allowed_token_ids=[stop, *few],
        logit_bias={stop: CERTAIN},
        stop_token_ids=[stop],
        bad_words=[few[:1], few[1:2], few[2:4]],
    )
    length, aborted_at, later = min(20, max(1, facts.max_model_len - 12)), 4, 7
    requests = [
        Request(
            prompts.tokens(length),
            max_tokens=10,
            sampling=replace(stateful, min_tokens=least),
            aborted_at=aborted_at if least == 8 else None,
        )
        for least in (1, 8, 2, 8, 1, 8, 3, 8)
    ]
    # This one is aborted in prefill, and then another takes its blocks from the prefix cache.
    unfinished = prompts.tokens(max(1, min(150, facts.max_model_len - 4)))
    requests.append(Request(unfinished, max_tokens=4, arrival=2, aborted_at=aborted_at))
    requests.append(Request(unfinished, max_tokens=1, arrival=aborted_at))
    # A sampler may skip its processors unless some request has them, so the last one does.
    narrow = Sampling(allowed_token_ids=few)
    for sampling in (*[Sampling(), narrow] * 4, replace(narrow, frequency_penalty=2.0), stateful):
        requests.append(Request(prompts.tokens(length), None, 6, sampling, arrival=later))
    for seed in prompts.seed(), None:
        several = Sampling(2.0, seed=seed, n=4)
        requests.append(Request(prompts.tokens(length), None, 10, several, arrival=later))
    whole = facts.max_num_batched_tokens
    budgets = whole, whole, 48, 48, whole
    return fitted(facts, Plan(requests, budgets, takes_last_blocks_at=[0, later]))


def reused_coverage(run: EngineRun, facts: EngineFacts) -> Coverage:
    requests = run.requests.values()
    aborted = sum(each.aborted_at is not None for each in requests)
    stopped = sum(x.aborted_at is None and len(x.answer) < x.max_tokens for x in requests)
    ran = (each for step in run.recordings[0].steps for each in step.scheduled)
    # A request that hits the prefix cache also names blocks that another has had.
    given = [block for each in ran if not each.start for block in each.new_blocks if block]
    again, samples = len(given) - len(set(given)), sum(each.sampling.n > 1 for each in requests)
    summary = (
        f"{aborted} requests aborted and {stopped} stopped, {again} of their cache blocks reused, "
        f"and {samples} samples that share their prompts"
    )
    return Coverage(bool(aborted and stopped and again and samples), summary)


def penalized(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    """Each answer may use only a few tokens, so that its processors decide among them."""

    def request(sampling: Sampling, few: list[int]) -> Request:
        # Only the repetition penalty counts the prompt's tokens.
        tokens = [*few[::2], *few[:1], *prompts.tokens(2)]
        return Request(tokens, None, _DRAWS, replace(sampling, allowed_token_ids=few))

    requests = []
    for least in range(1, _REQUESTS_PER_SETTING + 1):
        drawn = replace(PENALTIES[-1], temperature=0.5, top_k=2, seed=prompts.seed())
        for sampling in (*PENALTIES, drawn):
            requests.append(request(sampling, words_without_eos(prompts, facts, 8)))
        # The frequency penalty makes these answers go through all their tokens.
        few, rotating = words_without_eos(prompts, facts, 5), Sampling(frequency_penalty=2.0)
        a, b, c, d, e = few
        bias = {word: prompts.generator.uniform(-4, 4) for word in few}
        pairs = [[b, c], [c, d], [d, e], [e, b]]
        triples = [[b, c, d], [c, d, b], [d, b, c], [b, d, c], [d, c, b], [c, b, d]]
        stopping = Sampling(logit_bias={a: CERTAIN}, stop_token_ids=[e, a], min_tokens=3 * least)
        for sampling in (
            replace(rotating, logit_bias=bias),
            replace(PENALTIES[1], logit_bias=bias),
            replace(rotating, bad_words=[[a], *pairs]),
            replace(rotating, bad_words=triples),
            stopping,
        ):
            requests.append(request(sampling, few))
    # The prompts' log-probabilities come in chunks, and none may be lost to the prefix cache.
    scored = prompts.tokens(max(2, min(2 * facts.block_size + 8, 40, facts.max_model_len - 2)))
    for tokens, count, wait in (scored[::-2], 0, 0), (scored, 3, 0), (scored, 1, 4):
        sampling = Sampling(prompt_logprobs=min(count, facts.max_logprobs))
        requests.append(Request(tokens, None, 2, sampling, arrival=_DRAWS + wait))
    return fitted(facts, Plan(requests, [*[facts.max_num_batched_tokens] * _DRAWS, 24]))


def penalized_coverage(run: EngineRun, facts: EngineFacts) -> Coverage:
    requests = run.requests.values()
    used = {name for each in requests for name in each.sampling.processors}
    draws = sum(len(each.answer) for each in requests if each.sampling.processors)
    summary = f"{draws} tokens under {', '.join(name for name in PROCESSORS if name in used)}"
    is_recorded = any(step.prompt_logits for each in run.recordings for step in each.steps)
    if not (is_recorded and facts.logprobs_mode.startswith("raw")):
        gap = "the log-probabilities of prompts were not compared"
        return Coverage(used == {*PROCESSORS}, summary, [gap])
    scored = sum(len(each.prompt_logprobs) for each in requests)
    return Coverage(used == {*PROCESSORS}, f"{summary}, and {scored} prompt tokens scored")
