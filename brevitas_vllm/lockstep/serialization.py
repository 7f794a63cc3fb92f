"""Recordings as bytes, so that ranks on other machines need no shared disk."""

import io

import torch

from ..numerics.sharding import Shard
from ..numerics.tensors import Quantized
from ..vllm_utils.tracing import OutputQuantization
from .recording import Recording, ScheduledTokens, Step
from .sites import SITE_KINDS

_CLASSES = [Recording, Step, ScheduledTokens, OutputQuantization, Quantized, Shard]


def to_bytes(recording: Recording) -> bytes:
    buffer = io.BytesIO()
    torch.save(recording, buffer)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Recording:
    with torch.serialization.safe_globals([*_CLASSES, *(kind.call_type for kind in SITE_KINDS)]):
        recording: Recording = torch.load(io.BytesIO(data), weights_only=True)
    return recording
