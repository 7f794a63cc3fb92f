"""What is asked of an engine, and what it answers."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

# Far enough apart that no two requests ever decode at the same position.
PROMPT_LENGTHS = (3, 11, 26)
NEW_TOKENS = 4


def random_prompts(vocabulary: int, seed: int = 0) -> list[list[int]]:
    """Prompts that differ at every position, so that a token and its position name a request."""
    choose = random.Random(seed)
    columns = [
        choose.sample(range(vocabulary), len(PROMPT_LENGTHS)) for _ in range(max(PROMPT_LENGTHS))
    ]
    return [[column[row] for column in columns[:n]] for row, n in enumerate(PROMPT_LENGTHS)]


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
    prompts: list[list[int]]
    new_tokens: int = NEW_TOKENS
    engine_args: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    generated: list[list[int]]
    recordings: list[bytes]  # one for each rank
