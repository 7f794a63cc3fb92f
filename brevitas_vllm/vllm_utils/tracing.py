"""The optional interface by which a quantization method shows the recorder what it computes.

From outside, a vLLM layer shows only its input and output. A method that implements `Traceable`
also shows its codes and intermediate values, for each of the checkpoint's layers that it serves.
It gets them out of the model with `observing.observe`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from ..numerics.row_sums import RowSums, row_sums
from ..numerics.sharding import Shard
from ..numerics.tensors import Quantized


@dataclass(frozen=True)
class OutputQuantization:
    """What went into a layer's output quantizer, and what came out."""

    input: Tensor
    codes: Tensor
    result: Tensor


@dataclass(frozen=True)
class LinearCall:
    """What one rank computed for one linear layer of the checkpoint. Rows are tokens."""

    input: Tensor
    # The input features that this rank has. Only a row-parallel layer has less than all of them.
    shard: Shard
    # A row-parallel layer's output is this rank's partial sum, unless `all_reduced` is set.
    output: Tensor
    # For each column of `output`, its index among the layer's output features in the checkpoint.
    out_indices: Tensor
    transformed: tuple[Tensor, ...] = ()  # the input after each rotation or multiplier
    quantized: Quantized | None = None  # the codes and scales that the kernel multiplied
    output_quantization: OutputQuantization | None = None
    kernels: tuple[str, ...] = ()
    all_reduced: bool = False
    # vLLM's `skip_bias_add`: the output lacks the bias, because the model adds it later.
    bias_deferred: bool = False
    # MLA folds this layer's weight into attention when it decodes, and then does not call it.
    absorbed: bool = False
    # With LoRA on, what this rank made of the layer's result by adding each token's adapter. In a
    # row-parallel layer it is a partial sum, also after an output quantizer.
    adapted: Tensor | None = None
    first_column: int = 0  # where `output` begins among this rank's outputs of a fused layer

    @property
    def result(self) -> Tensor:
        """What the model goes on with."""
        own = self.output_quantization.result if self.output_quantization else self.output
        return own if self.adapted is None else self.adapted

    def row_sums(self) -> RowSums:
        x = [self.input, *self.transformed][-1]
        return row_sums(self.quantized.dequantize() if self.quantized else x, x, self.output)

    def columns_of(self, fused: Tensor) -> Tensor:
        """This layer's part of the output of the fused layer that it is in."""
        return fused[:, self.first_column : self.first_column + len(self.out_indices)]


OnCall = Callable[[str, LinearCall], None]


@runtime_checkable
class Traceable(Protocol):
    def trace(self, layer: Any, on_call: OnCall) -> Mapping[str, str]:
        """From now on, report each call of a linear layer to `on_call`, by its checkpoint name.

        Returns the checkpoint's layers that `layer` holds on this rank, each with its kernel.
        """
