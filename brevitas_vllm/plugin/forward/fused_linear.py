"""The forward pass of one vLLM layer, in which each logical layer has its own scheme and scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.base import values_of
from ...kernels.choice import choose_kernel
from ...numerics.activations import Gather
from ...numerics.invariance import served_linear
from ...numerics.linear import packed_weight
from ...numerics.sharding import Shard
from ...numerics.tensors import Quantized
from ...utils.lean_module import LeanModule
from ..kernels import times_folder
from .activation_ops import ActivationOp, QuantizeOp, input_ops, local_features
from .logical_layer import LogicalLayer


class FloatWeight(nn.Module):
    """Takes the place of a kernel, for a logical layer whose weight is not quantized."""

    name = "float"
    takes_codes = False
    values: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", weight, persistent=False)

    def forward(self, x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        return served_linear(values_of(x), self.values, bias)


class KernelGroup(LeanModule):
    """Adjacent logical layers that are alike enough for one kernel call to serve them all."""

    added_bias: Tensor | None
    low_rank_down: Tensor
    low_rank_up: Tensor

    def __init__(
        self, layers: Sequence[LogicalLayer], ops: Sequence[ActivationOp], shard: Shard
    ) -> None:
        super().__init__()
        first = layers[0]
        self.scheme, self.shard = first.layer.scheme, shard.resized(first.layer.padded_in_features)
        self.output_slices = [logical.output_slice for logical in layers]
        self.outputs = slice(first.output_slice.outputs.start, layers[-1].output_slice.outputs.stop)
        # A plain list is quicker to loop over, and the ModuleList makes them submodules.
        self.ops, self._registered = list(ops), nn.ModuleList(ops)
        tensors = {key: torch.cat([x.tensors[key] for x in layers]) for key in first.tensors}
        tensors |= first.sharded_extras(self.shard, tensors)
        if spec := self.scheme.weight:
            weight = packed_weight(spec, tensors, self.shard)
            self.kernel: Any = choose_kernel(weight, self.scheme.input, times_folder())
        else:
            self.kernel = FloatWeight(tensors["weight"])
        if ops and isinstance(ops[-1], QuantizeOp):
            ops[-1].kernel.with_values |= not self.kernel.takes_codes
        # The ranks' partial sums are added up, so only one of them may have the bias.
        added = tensors.get("added_bias") if shard.rank == 0 else None
        self.register_buffer("added_bias", None if added is None else added[:, 0], False)
        for name in ("low_rank_down", "low_rank_up"):
            self.register_buffer(name, tensors.get(name), persistent=False)

    @property
    def kernel_names(self) -> tuple[str, ...]:
        """The kernels of any rotations, of the quantizer and of the matmul, in that order."""
        kernels = (getattr(module, "kernel", None) for module in (*self.ops, self))
        return tuple(kernel.name for kernel in kernels if kernel is not None)

    def forward(self, x: Tensor, results: dict[nn.Module, Any], bias: Tensor | None) -> Tensor:
        """`results` caches each op's output, because groups can share their first ops."""
        operand: Tensor | Quantized = x
        for op in self.ops:
            if op not in results:
                results[op] = op(x)
            operand = results[op]
            x = operand if isinstance(operand, Tensor) else x
        # From here on, `x` is the input after all transforms but before the quantizer.
        x = local_features(x, self.shard)
        bias = self._buffers["added_bias"] if bias is None else bias[self.outputs]
        kernel: Any = self._modules["kernel"]
        output: Tensor = kernel(operand if isinstance(operand, Quantized) else x, bias)
        if self.scheme.low_rank:
            output = output + served_linear(served_linear(x, self.low_rank_down), self.low_rank_up)
        return output


def _can_share_a_kernel(a: LogicalLayer, b: LogicalLayer) -> bool:
    # Extras have no row for each output, so two layers' cannot be stacked. `weight_scale` is an
    # extra only if the weight's groups run along its outputs.
    unstackable = {"low_rank_down", "weight_scale"} & a.extras.keys()
    return (a.layer.scheme, a.layer.bias) == (b.layer.scheme, b.layer.bias) and not unstackable


class FusedLinear(LeanModule):
    def __init__(self, layers: Sequence[LogicalLayer], shard: Shard, gather: Gather) -> None:
        super().__init__()
        self.shard = shard
        groups: list[tuple[list[LogicalLayer], list[ActivationOp]]] = []
        for logical in layers:
            ops = input_ops(logical, shard, gather)
            previous_ops = groups[-1][1] if groups else []
            # Reuse the previous layer's ops for as long as they compute the same.
            for index, (new, old) in enumerate(zip(ops, previous_ops, strict=False)):
                if not new.equals(old):
                    break
                ops[index] = old
            if groups and ops == previous_ops and _can_share_a_kernel(groups[-1][0][-1], logical):
                groups[-1][0].append(logical)
            else:
                groups.append(([logical], ops))
        self.groups = [KernelGroup(group, ops, shard) for group, ops in groups]
        self._registered = nn.ModuleList(self.groups)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """From [tokens, this rank's input features] to [tokens, this rank's outputs]."""
        results: dict[nn.Module, Any] = {}
        if len(self.groups) == 1:
            return self.groups[0](x, results, bias)  # type: ignore[no-any-return]
        return torch.cat([group(x, results, bias) for group in self.groups], dim=1)
