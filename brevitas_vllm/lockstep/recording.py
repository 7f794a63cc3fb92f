"""What one rank of an engine computed."""

import io
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..numerics.sharding import Shard
from ..numerics.tensors import Quantized


def kept(tensor: Tensor) -> Tensor:
    """A copy that later in-place operations, such as an all-reduce, cannot change."""
    return tensor.detach().to("cpu", copy=True)


@dataclass
class Call:
    """One layer of the checkpoint in one step. If the shard is partial, so is the output's sum."""

    x: Tensor
    shard: Shard
    output: Tensor
    rows: Tensor  # which of the layer's outputs these are
    transformed: tuple[Tensor, ...] = ()  # this rank's columns after each transform
    quantized: Quantized | None = None
    bias_deferred: bool = False  # the model adds the bias itself, later
    kernels: tuple[str, ...] = ()  # those that ran it
    # What went into an output quantizer, and what it made of that.
    reduced: Tensor | None = None
    output_codes: Tensor | None = None
    result: Tensor | None = None  # also an embedding's rows


@dataclass
class Route:
    """A block's input, and for each of its tokens the experts chosen and their weights."""

    x: Tensor
    experts: Tensor
    weights: Tensor

    def tokens_of(self, expert: int) -> Tensor:
        return (self.experts == expert).any(1)


@dataclass
class Step:
    """One forward pass over a batch, in which the tokens of several requests lie end to end."""

    tokens: list[int]
    positions: list[int]
    calls: dict[str, Call] = field(default_factory=dict)
    routes: dict[int, Route] = field(default_factory=dict)  # by the block's number
    logits: Tensor | None = None  # for the last token of each request


@dataclass
class Recording:
    steps: list[Step] = field(default_factory=list)
    kernels: dict[str, str] = field(default_factory=dict)
    # Layers whose weight the engine also folds into attention, so that it calls them only at times.
    absorbed: list[str] = field(default_factory=list)
    weight_bytes: int = 0  # held by the quantized layers

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        torch.save(self, buffer)
        return buffer.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "Recording":
        with torch.serialization.safe_globals([Recording, Step, Call, Route, Quantized, Shard]):
            recording: Recording = torch.load(io.BytesIO(data), weights_only=True)
        return recording
