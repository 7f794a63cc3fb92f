"""What a workload is given, and what it answers."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..recordings.requests import Request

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

    @property
    def execution(self) -> str:
        graphs = "no CUDA graphs"
        if self.cudagraph_mode != "NONE":
            graphs = f"CUDA graphs ({self.cudagraph_mode})"
        return f"{'compiled' if self.compiled else 'not compiled'}, {graphs}"


def assumed_facts(config: Any, max_model_len: int, max_logprobs: int) -> EngineFacts:
    """For plans that are made without an engine.

    They read only the sizes and limits, and whether there is a prefix cache.
    """
    text = config.get_text_config()
    return EngineFacts(
        max_model_len=max_model_len,
        block_size=16,
        max_num_seqs=256,
        max_num_batched_tokens=max_model_len,
        enable_chunked_prefill=True,
        enable_prefix_caching=True,
        speculative=False,
        max_logprobs=max_logprobs,
        logprobs_mode="raw_logprobs",
        compiled=False,
        cudagraph_mode="NONE",
        limits=dict(position_limits(text, getattr(text, "sliding_window", None))),
    )


@dataclass(frozen=True)
class Prompts:
    """Where a workload's tokens come from."""

    words: Sequence[int]  # the tokens that may appear in plain text
    short: Sequence[Request]  # These are made beforehand, because an image needs a processor.
    generator: random.Random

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


@dataclass(frozen=True)
class Coverage:
    """Whether a workload reached its regime, with what it did or why it did not."""

    reached: bool
    summary: str
    gaps: Sequence[str] = ()  # what it had to leave out, although it reached its regime

    def __str__(self) -> str:
        return "; ".join([self.summary, *self.gaps])
