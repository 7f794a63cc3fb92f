"""The optional interface by which quantizers in front of attention show the recorder their work.

It is for attention what `tracing` is for linear layers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from ..numerics.attention import QuantizedHeads


@dataclass(frozen=True)
class OperandCall:
    """What one rank made of its queries, keys or values. The tensors are [tokens, heads * size]."""

    input: Tensor  # after any rotation, and for queries after scaling
    quantized: QuantizedHeads
    query_heads: int  # on this rank
    kernels: tuple[str, ...] = ()
    # Whether the KV cache holds these codes, at one byte each.
    cached_as_codes: bool = False

    @property
    def output(self) -> Tensor:
        return self.quantized.output


@runtime_checkable
class TraceableAttention(Protocol):
    # The name of the softmax in the checkpoint, if it is quantized.
    softmax_name: str | None

    def trace_operands(self, on_call: Callable[[str, OperandCall], None]) -> None:
        """From now on, report each operand to `on_call`, by its name in the checkpoint."""
