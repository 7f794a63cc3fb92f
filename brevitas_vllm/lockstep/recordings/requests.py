"""The requests that both the engine and the reference run."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# With 16 tokens in a step, the short prompts decode while the longest is still in prefill.
PROMPT_LENGTHS = (3, 11, 26)
BAN = -100.0  # the lowest bias that the API takes
# The settings that change a request's logits, besides its allowed tokens and its temperature.
PROCESSORS = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "bad_words", "min_tokens"),
)


@dataclass(frozen=True)
class Image:
    """Holds NumPy arrays, because a pipe would try to send tensors as shared memory."""

    pixels: NDArray[Any]
    prompt: list[int]  # the request's prompt as vLLM takes it, with a single token for the image
    token: int  # the image's token, which the model's processor repeats for each patch
    arrays: Mapping[str, NDArray[Any]]  # what the model's processor made of the pixels
    mask_names: Sequence[str]  # the model's inputs that say which tokens are the image's


@dataclass(frozen=True)
class Sampling:
    """As in vLLM's `SamplingParams`. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    logprobs: int | None = None
    allowed_token_ids: list[int] | None = None
    logit_bias: Mapping[int, float] | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bad_words: list[list[int]] | None = None  # as their tokens
    min_tokens: int = 0
    stop_token_ids: list[int] | None = None
    prompt_logprobs: int | None = None
    n: int = 1

    @property
    def processors(self) -> list[str]:
        return [name for name in PROCESSORS if getattr(self, name) != getattr(Sampling, name)]

    def banning(self, tokens: Sequence[int]) -> "Sampling":
        bias = {**dict.fromkeys(tokens, BAN), **(self.logit_bias or {})}
        return replace(self, logit_bias=bias or None)


@dataclass(frozen=True)
class AdapterRequest:
    """As in vLLM's `LoRARequest`."""

    number: int  # from 1
    folder: str
    fused_experts: bool = False  # whether its file has one tensor for all experts of a block


@dataclass(frozen=True)
class Request:
    tokens: list[int]  # the prompt
    image: Image | None = None
    max_tokens: int = 4
    sampling: Sampling = Sampling()
    arrival: int = 0  # the step of its workload before which it is added
    adapter: AdapterRequest | None = None
    aborted_at: int | None = None  # the step before which it is aborted, unless it has ended
    cache_salt: str | None = None
    variant: str = ""  # how it is run, if the same request is also run in other ways
    # These are filled in once an engine has answered, and have an entry for each new token.
    answer: Sequence[int] = ()
    logprobs: Sequence[Mapping[int, float]] = ()
    prompt_logprobs: Sequence[Mapping[int, float]] = ()  # from the prompt's second token on

    def model_inputs(self) -> dict[str, Tensor]:
        """The keyword arguments for a transformers model."""
        ids = torch.tensor([self.tokens])
        if self.image is None:
            return {"input_ids": ids}
        is_image = (ids == self.image.token).int()
        tensors = {key: torch.from_numpy(array) for key, array in self.image.arrays.items()}
        return {"input_ids": ids, **dict.fromkeys(self.image.mask_names, is_image), **tensors}


def reserved_tokens(config: Any) -> list[int]:
    """Tokens that stand for an image or other media, and so must not appear in plain text."""
    media = re.compile(r"(image|video|vision|audio|boi|eoi)_\w*token_(id|index)")
    ids = {value for key, value in vars(config).items() if media.fullmatch(key)}
    return sorted(ids & set(range(config.get_text_config().vocab_size)))


def text_tokens(config: Any) -> list[int]:
    reserved = reserved_tokens(config)
    return [word for word in range(config.get_text_config().vocab_size) if word not in reserved]


def random_requests(config: Any, seed: int = 0) -> list[Request]:
    """The prompts differ at every position, so an engine that mixes up two requests will fail."""
    generator, words = random.Random(seed), text_tokens(config)
    by_position = [generator.sample(words, len(PROMPT_LENGTHS)) for _ in range(max(PROMPT_LENGTHS))]
    return [
        Request([tokens[index] for tokens in by_position[:length]])
        for index, length in enumerate(PROMPT_LENGTHS)
    ]
