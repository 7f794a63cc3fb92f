"""What is asked of an engine, and what it answers."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# Far enough apart that no two requests ever decode at the same position.
PROMPT_LENGTHS = (3, 11, 26)
NEW_TOKENS = 4


@dataclass(frozen=True)
class Image:
    """In arrays, because a pipe would send tensors as shared memory."""

    pixels: NDArray[Any]
    prompt: list[int]  # with one token for the image, as vLLM takes it
    token: int
    arrays: Mapping[str, NDArray[Any]]  # what the model's own processor made of the pixels


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    image: Image | None = None

    def model_inputs(self) -> dict[str, Tensor]:
        ids = torch.tensor([self.tokens])
        if self.image is None:
            return {"input_ids": ids}
        kinds = (ids == self.image.token).int()
        tensors = {key: torch.from_numpy(array) for key, array in self.image.arrays.items()}
        return {"input_ids": ids, "mm_token_type_ids": kinds, **tensors}


def reserved_tokens(config: Any) -> list[int]:
    """Tokens that stand for images and the like, and mean nothing in a text."""
    media = re.compile(r"(image|video|vision|audio|boi|eoi)_\w*token_(id|index)")
    found = {value for key, value in vars(config).items() if media.fullmatch(key)}
    return sorted(found & set(range(config.get_text_config().vocab_size)))


def random_requests(config: Any, seed: int = 0) -> list[Request]:
    """Prompts that differ at every position, so that a token and its position name a request."""
    choose, reserved = random.Random(seed), reserved_tokens(config)
    words = [word for word in range(config.get_text_config().vocab_size) if word not in reserved]
    columns = [choose.sample(words, len(PROMPT_LENGTHS)) for _ in range(max(PROMPT_LENGTHS))]
    return [Request([c[row] for c in columns[:n]]) for row, n in enumerate(PROMPT_LENGTHS)]


@dataclass(frozen=True)
class Platform:
    name: str
    chosen_for_lack_of_another: bool
    vllm_version: str
    device: str
    dtypes: tuple[torch.dtype, ...]
    devices: int | None  # None where ranks need no device of their own

    def __str__(self) -> str:
        why = ", because vLLM found no platform here" if self.chosen_for_lack_of_another else ""
        return f"vLLM {self.vllm_version} on {self.name}{why}"


@dataclass(frozen=True)
class Job:
    folder: str
    dtype: str
    tp: int
    requests: list[Request]
    new_tokens: int = NEW_TOKENS
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    banned_tokens: Sequence[int] = ()
    top_tokens: int | None = None  # how many of the likeliest to return for each new token


@dataclass(frozen=True)
class JobResult:
    generated: list[list[int]]
    recordings: list[bytes]  # one for each rank
    top_tokens: list[list[set[int]]]
