"""What is asked of an engine, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..checkpoint.schema import Layer
from ..lockstep.requests import Request


@dataclass(frozen=True)
class Platform:
    name: str
    chosen_for_lack_of_another: bool
    vllm_version: str
    device: str
    dtypes: tuple[torch.dtype, ...]
    devices: int | None  # It is None if ranks need no device of their own, as on a CPU.

    def __str__(self) -> str:
        why = ", because vLLM found no platform here" if self.chosen_for_lack_of_another else ""
        return f"vLLM {self.vllm_version} on {self.name}{why}"


@dataclass(frozen=True)
class FloatLayer:
    """A layer of a float checkpoint, for the recorder to find in vLLM's model."""

    layer: Layer
    transposed: bool  # A `Conv1D` stores its weight as [in_features, out_features].


@dataclass(frozen=True)
class Job:
    """One engine start, and the requests that it runs."""

    folder: str
    dtype: str
    tp: int
    requests: list[Request]
    new_tokens: int = 4
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    banned_tokens: Sequence[int] = ()
    top_tokens: int | None = None  # how many of the likeliest to return for each new token
    float_layers: Sequence[FloatLayer] = ()


@dataclass(frozen=True)
class JobResult:
    request_ids: list[str]  # as vLLM's scheduler knows them, in the order of the job's requests
    generated: list[list[int]]
    recordings: list[bytes]  # one for each rank
    top_tokens: list[list[set[int]]]
