"""What a workload is given, and what it answers."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..recordings.requests import Request

CPU_POSITIONS = 1 << 14
# Attention's cost grows with the square of the length, so a longer sequence has only some queries
# compared. The stride is a prime below 16, so it meets every tile, and every place in one.
EVERY_QUERY_UP_TO, FAR_QUERY_STRIDE = 2304, 13
_LONG = 2100
# The reference attends on the CPU, which takes too long far beyond this.
_FARTHEST_LIMIT = 8192
_PAST_A_LIMIT = 200


def position_limits(text_config: Any, window: int | None) -> Iterator[tuple[str, int]]:
    """The positions past which the model computes in another way, by what they are called."""
    if window:
        yield "the sliding window", window
    if chunk := getattr(text_config, "attention_chunk_size", None):
        yield "the attention chunk", chunk
    rope = getattr(text_config, "rope_parameters", None) or {}
    # A model with several types of layer has one set of parameters for each.
    for each in (rope, *filter(lambda value: isinstance(value, dict), rope.values())):
        if length := each.get("original_max_position_embeddings"):
            yield "the rotary embedding's original length", length


def long_length(limits: Mapping[str, int]) -> int:
    """The length of the longest request of any workload, in a model that allows it."""
    return max([_LONG, *(n + _PAST_A_LIMIT for n in limits.values() if n <= _FARTHEST_LIMIT)])


@dataclass(frozen=True)
class EngineFacts:
    """What a running engine's config came to, by vLLM's names."""

    max_model_len: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_chunked_prefill: bool
    enable_prefix_caching: bool
    speculative: bool
    max_logprobs: int
    logprobs_mode: str
    compiled: bool
    cudagraph_mode: str
    # The positions past which the model computes in another way, by what they are called.
    limits: Mapping[str, int]
    disable_chunked_mm_input: bool = False
    # Whether a chunk of prefill must end at a cache block's end, for the sake of recurrent state.
    aligns_prefill: bool = False
    cache_blocks: int = 0
    largest_graph: int = 0  # the tokens of the largest CUDA graph, if there is any
    eos_tokens: Sequence[int] = ()
    batch_invariant: bool = False  # whether the engine was asked to be
    # The most tokens that a workload may put into one request or one step.
    positions: int = CPU_POSITIONS
    # The `max_model_len` that `vllm serve` would have, if we gave the engine another.
    served_model_len: int | None = None
    # The `gpu_memory_utilization`, if we chose it. `vllm serve` may then have a larger cache.
    memory_share: float | None = None

    @property
    def longest_request(self) -> int:
        return min(self.max_model_len, self.positions)

    @property
    def execution(self) -> str:
        graphs = "no CUDA graphs"
        if self.cudagraph_mode != "NONE":
            graphs = f"CUDA graphs ({self.cudagraph_mode})"
        return f"{'compiled' if self.compiled else 'not compiled'}, {graphs}"


def as_list(tokens: int | list[int] | None) -> list[int]:
    """A config may name no stop token, one or several."""
    return [tokens] if isinstance(tokens, int) else tokens or []


def assumed_facts(config: Any, max_model_len: int, max_logprobs: int) -> EngineFacts:
    """For plans that are made without an engine.

    They read only the sizes and limits, and whether there is a prefix cache.
    """
    text = config.get_text_config()
    return EngineFacts(
        max_model_len=max_model_len,
        block_size=16,
        max_num_seqs=128,
        max_num_batched_tokens=min(max_model_len, 2048),
        enable_chunked_prefill=True,
        enable_prefix_caching=True,
        speculative=False,
        max_logprobs=max_logprobs,
        logprobs_mode="raw_logprobs",
        compiled=False,
        cudagraph_mode="NONE",
        limits=dict(position_limits(text, getattr(text, "sliding_window", None))),
        eos_tokens=as_list(getattr(text, "eos_token_id", None)),
    )


@dataclass(frozen=True)
class UserText:
    tokens: Sequence[int]
    start: Sequence[int]  # what the tokenizer puts before any text, such as a BOS token


@dataclass(frozen=True)
class Prompts:
    """Where a workload's tokens come from."""

    words: Sequence[int]  # the tokens that may appear in plain text
    short: Sequence[Request]  # These are made beforehand, because an image needs a processor.
    generator: random.Random
    text: UserText | None = None
    # A server takes bad words as text. These tokens are each a word, and this is its text.
    spellings: Mapping[int, str] = field(default_factory=dict)

    def tokens(self, count: int) -> list[int]:
        return self.generator.choices(self.words, k=count)

    def seed(self) -> int:
        return self.generator.getrandbits(32)


@dataclass(frozen=True)
class Plan:
    requests: Sequence[Request]
    # The most tokens in each step, as when other requests take the rest. The last entry repeats.
    step_tokens: Sequence[int] = ()
    # Whether the KV cache loses its free blocks once the requests are running.
    squeezes_cache: bool = False
    # From each of these steps on, requests get the last of the free cache blocks first.
    takes_last_blocks_at: Sequence[int] = ()

    @property
    def compares_bits(self) -> bool:
        return any(each.variant for each in self.requests)


def fitted(facts: EngineFacts, plan: Plan) -> Plan | str:
    needed = max(len(request.tokens) + request.max_tokens for request in plan.requests)
    if needed <= facts.max_model_len:
        return plan
    return f"it needs {needed} positions, but max_model_len is {facts.max_model_len}"


def uneven_lengths(total: int, count: int, prompts: Prompts, most: int | None = None) -> list[int]:
    """Lengths with this sum, unless they would have to be longer than `most`."""
    most = most or total
    lengths = [min(most, total // count + (index < total % count)) for index in range(count)]
    for index in range(0, count - 1, 2):
        moved = min(prompts.generator.randrange(lengths[index]), most - lengths[index + 1])
        lengths[index : index + 2] = lengths[index] - moved, lengths[index + 1] + moved
    return lengths


@dataclass(frozen=True)
class Coverage:
    """Whether a workload reached its regime, with what it did or why it did not."""

    reached: bool
    summary: str
    gaps: Sequence[str] = ()  # what it had to leave out, although it reached its regime

    def __str__(self) -> str:
        return "; ".join([self.summary, *self.gaps])
