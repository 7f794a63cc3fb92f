"""The requests of each workload. They follow from a seed, and shrink to fit the engine."""

from dataclasses import replace

from ..recordings.requests import Request, Sampling
from .base import EngineFacts, Plan, Prompts, fitted, long_length, uneven_lengths

# No block size divides this, so chunks begin and end inside cache blocks.
_CHUNK = 700
# For each step of `crowded`: the requests that have run since the first, and the tokens that join.
# The sums fall into every range between two powers of two, where kernels change their tiles.
_CROWD = (
    *((70, 1040), (70, 460), (70, 200), (70, 70), (66, 0), (40, 0)),
    *((20, 0), (11, 0), (6, 0), (3, 0), (2, 0), (1, 0)),
)
# A large model keeps a few rows of each step, so the user's text goes in small steps.
TEXT_TOKENS, _TEXT_PROMPT, _TEXT_STEP = 2048, 512, 64
_TEMPERATURES = 0.5, 1.5
_DRAWING_REQUESTS, _UNSEEDED_REQUESTS, _DRAWS = 20, 4, 8
_TRUNCATED = (
    Sampling(1.5, top_k=2),
    Sampling(1.0, top_k=20),
    Sampling(1.5, top_p=0.3),
    Sampling(1.0, top_p=0.6),
    Sampling(1.5, min_p=0.3),
    Sampling(1.5, top_k=4, top_p=0.5),
    Sampling(0.7, top_k=40, top_p=0.9, min_p=0.05),
)


def short(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    # Prefill then takes three steps, so some batches mix it with decode, even in a pipeline.
    budget = 16
    # If a step had room for a whole block, an aligned chunk would wait until nothing decodes.
    budget -= facts.aligns_prefill
    if facts.disable_chunked_mm_input:  # An image that no step has room for would wait forever.
        budget += sum(len(r.tokens) - len(r.image.prompt) for r in prompts.short if r.image)
    return fitted(facts, Plan(prompts.short, step_tokens=[budget]))


def long(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    length, new_tokens = min(facts.max_model_len, long_length(facts.limits)), 8
    requests = [
        Request(prompts.tokens(5), max_tokens=new_tokens),
        Request(prompts.tokens(max(1, length - new_tokens)), max_tokens=new_tokens),
    ]
    return fitted(facts, Plan(requests, step_tokens=[min(_CHUNK, length // 3)]))


def crowded(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    (crowd, tokens), requests = _CROWD[0], []
    # If the engine takes fewer requests at once, longer prompts still fill a large step.
    crowd = min(crowd, facts.max_num_seqs)
    for index, length in enumerate(uneven_lengths(tokens, crowd, prompts)):
        steps = sum(index < running for running, _ in _CROWD)
        length = max(1, min(length, facts.max_model_len - steps))
        requests.append(Request(prompts.tokens(length), max_tokens=steps))
    for step, (_, joining) in list(enumerate(_CROWD))[1:]:
        for length in uneven_lengths(joining, -(-joining // 50), prompts) if joining else ():
            length = min(length, facts.max_model_len - 1)
            requests.append(Request(prompts.tokens(length), max_tokens=1, arrival=step))
    return fitted(facts, Plan(requests))


def prefix(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    if not facts.enable_prefix_caching:
        return "the engine has prefix caching off"
    block = facts.block_size
    blocks = 3 if facts.max_model_len > 4 * block else 2
    shared, edge = prompts.tokens(blocks * block + 2), (blocks - 1) * block

    def parting_at(position: int) -> list[int]:
        parting = next(word for word in prompts.words if word != shared[position])
        return [*shared[:position], parting, *prompts.tokens(3)]

    # The second one hits a block that is computed in the same step.
    first = [shared, parting_at(block), other := prompts.tokens(block + 1)]
    later = [
        *map(parting_at, (edge - 1, edge, edge + 1, edge + block // 2)),
        shared,
        # All of this one is in the cache, but its last token must still give logits.
        shared[: blocks * block],
        # Each of these blocks is cached, but the later ones after another first, so they must miss.
        other[:block] + shared[block:],
        # Some back ends attend to a prefix only once if many requests in a batch share it.
        *(shared[: blocks * block] + prompts.tokens(2) for _ in range(12)),
    ]
    requests = [Request(tokens, max_tokens=2) for tokens in first]
    requests += [Request(tokens, max_tokens=3, arrival=2) for tokens in later]
    return fitted(facts, Plan(requests))


def preempted(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    if facts.max_num_seqs < 2:
        return "the engine runs one request at a time"
    # All need a new block in the same step. One then loses all its blocks, and one only some.
    blocks = 3 if facts.max_model_len > 4 * facts.block_size else 1
    length = max(1, blocks * facts.block_size - 2)
    requests = [Request(prompts.tokens(length), max_tokens=6) for _ in range(6)]
    return fitted(facts, Plan(requests, squeezes_cache=True))


def sampled(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    def request(sampling: Sampling, logprobs: int | None) -> Request:
        logprobs = None if logprobs is None else min(logprobs, facts.max_logprobs)
        sampling = replace(sampling, seed=prompts.seed(), logprobs=logprobs)
        return Request(prompts.tokens(2), max_tokens=_DRAWS, sampling=sampling)

    requests = [request(Sampling(t), None) for t in _TEMPERATURES for _ in range(_DRAWING_REQUESTS)]
    requests += [request(each, count) for each in (*_TRUNCATED, Sampling()) for count in (0, 5)]
    # Twins have the same prompt and seed, and so must draw the same tokens.
    requests += requests[_DRAWING_REQUESTS : _DRAWING_REQUESTS + 2]
    # A sampler that gives one row another's settings then fails.
    prompts.generator.shuffle(requests)
    # On a GPU, vLLM has a fused sampler for batches in which no request is seeded or greedy.
    requests += [
        Request(prompts.tokens(2), max_tokens=_DRAWS, sampling=each, arrival=_DRAWS + 2)
        for each in _TRUNCATED * _UNSEEDED_REQUESTS
    ]
    return fitted(facts, Plan(requests))


def speculative(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    """Each answer may use only two tokens. So n-grams always match, and often guess wrongly."""
    if not facts.speculative:
        return "the engine has speculative decoding off"
    requests = []
    for index in range(8):
        pair = prompts.generator.sample(prompts.words, 2)
        tokens = prompts.tokens(3 + index) + pair + prompts.generator.choices(pair, k=16)
        sampling = Sampling(
            2.0 * (index % 2),
            seed=prompts.seed(),
            logprobs=min(2, facts.max_logprobs),
            allowed_token_ids=pair,
        )
        requests.append(Request(tokens, max_tokens=12, sampling=sampling))
    return fitted(facts, Plan(requests))


def text(prompts: Prompts, facts: EngineFacts) -> Plan | str:
    if not (given := prompts.text):
        return "no text was given; --text FILE adds yours"
    length = max(1, min(_TEXT_PROMPT, facts.max_model_len - 4) - len(given.start))
    pieces = (given.tokens[at : at + length] for at in range(0, len(given.tokens), length))
    return fitted(facts, Plan([Request([*given.start, *each]) for each in pieces], [_TEXT_STEP]))
